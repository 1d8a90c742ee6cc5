"""A text as the engine runs it."""

from typing import Any

import numpy as np

from runtime_core.embeddings.backbone import STATES, TOKEN_TYPES
from runtime_core.embeddings.texts import Text
from runtime_core.engine import Scoring
from runtime_core.engine.batch_scheduler import Batch
from runtime_core.engine.sequence import Span
from runtime_core.graph import Step
from runtime_core.graph.quants import Floats


def sequence_for(text: Text, *, first_pooled: int, width: int, two_way: bool) -> Scoring:
    """A sequence that collects the text's final states. Under two-way attention it is one span, which no step cuts."""
    sequence = Scoring(text.tokens, last=len(text.tokens) - first_pooled, width=width, output=STATES)
    if two_way:
        sequence.spans = [Span(0, len(text.tokens), digest=b"", whole=True, content=text)]
    return sequence


class TokenTypes:
    """Gives each token of a step its type's row, which tells BERT the document from the query."""

    def __init__(self, rows: Floats) -> None:
        self._rows = rows

    def inputs(self, batch: Batch, step: Step) -> dict[str, Floats]:
        texts: list[Text] = [sequence.spans[0].content for sequence, _ in batch]
        first_typed = [len(text.tokens) - text.second_type for text in texts]
        is_second = step.positions >= np.repeat(first_typed, np.diff(step.starts))
        return {TOKEN_TYPES: self._rows[is_second.astype(np.intp)]}

    def stats(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass
