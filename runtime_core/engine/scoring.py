"""A sequence of given tokens whose logits, or whose rows of another output, are wanted."""

from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from runtime_core.engine.sequence import NonFiniteLogits, Sequence
from runtime_core.errors import Error, PromptError
from runtime_core.graph import LOGITS


class Scoring(Sequence):
    """Collects an output's rows for its `last` tokens, and then completes the future `rows`."""

    def __init__(self, tokens: list[int], *, last: int, width: int, output: str = LOGITS) -> None:
        super().__init__(tokens, first_wanted=len(tokens) - last, output=output)
        self.rows: Future[NDArray[np.float32]] = Future()
        self._rows = np.empty((last, width), np.float32)

    def fit(self, context: int) -> None:
        if len(self.tokens) > context:
            self.fail(
                PromptError(f"the context was reset to {context} tokens, fewer than these", remedy="raise ctx_size")
            )

    def consume(self, rows: NDArray[np.float32]) -> None:
        if not np.isfinite(rows).all():
            raise NonFiniteLogits
        self._rows[self.first_wanted - len(self.tokens) :][: len(rows)] = rows
        self.first_wanted += len(rows)
        if self.first_wanted == len(self.tokens):
            self.finished = True
            self.rows.set_result(self._rows)

    def cancel(self) -> None:
        self.finished = True
        self.rows.cancel()

    def fail(self, error: Error) -> None:
        self.finished = True
        self.rows.set_exception(error)
