"""The drafter for EAGLE-3 and MTP heads, which makes one guess in each pass of the head."""

from dataclasses import replace

from runtime_core.drafts.drafters.base import DraftToken, Floats, likeliest
from runtime_core.drafts.drafters.head import HeadDrafter, HeadInput
from runtime_core.drafts.heads.eagle3 import CARRIED
from runtime_core.engine.sequence import Sequence
from runtime_core.graph import LOGITS, Outputs


class Eagle3Drafter(HeadDrafter):
    """Drafts a chain. The first guess reads the target's states, and each later one the head's own previous state.

    The KV of those later rows is provisional: it is overwritten once the target's real states for them arrive.
    """

    lookahead = 1
    _carried: dict[Sequence, Floats]  # the head's state after each sequence's latest guess

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        inputs = [self._chained_input(each) for each in sequences if each.draft]
        starting = [each for each in sequences if self._can_start_draft(each)]
        inputs += [replace(self._pending_input(each), output_rows=1) for each in starting]
        self._carried = {}
        return self._guess_from(inputs)

    def _chained_input(self, sequence: Sequence) -> HeadInput:
        """One row, which pairs the sequence's latest guess with the state that made it."""
        return HeadInput(
            sequence=sequence,
            start=sequence.length - 2,
            tokens=sequence.draft[-1:],
            last_inputs={CARRIED: self._carried[sequence]},
            output_rows=1,
        )

    def _read(self, sequence: Sequence, outputs: Outputs) -> DraftToken:
        self._carried[sequence] = outputs[CARRIED].copy()
        token_ids = self._head.token_ids
        best, confidence = likeliest(outputs[LOGITS][0, : len(token_ids)])
        return DraftToken(int(token_ids[best]), confidence)
