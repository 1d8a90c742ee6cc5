"""EAGLE-3: a chain of rows, each fed the state of the one before. The target's real states then overwrite them."""

from dataclasses import replace

from runtime_core.drafts.drafters.base import DraftToken, Floats, likeliest
from runtime_core.drafts.drafters.head import HeadDrafter, Rows
from runtime_core.drafts.heads.eagle3 import CARRIED
from runtime_core.engine.sequence import Sequence
from runtime_core.graph import LOGITS, Outputs


class Eagle3Drafter(HeadDrafter):
    lookahead = 1
    _carried: dict[Sequence, Floats]

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        shares = [self._chained(each) for each in sequences if each.draft]
        shares += [replace(self._take(each), wanted=1) for each in sequences if self._has_news(each)]
        self._carried = {}
        return self._guesses(shares)

    def _chained(self, sequence: Sequence) -> Rows:
        inputs = {CARRIED: self._carried[sequence]}
        return Rows(
            sequence=sequence, start=sequence.length - 2, tokens=sequence.draft[-1:], last_inputs=inputs, wanted=1
        )

    def _read(self, sequence: Sequence, outputs: Outputs) -> DraftToken:
        self._carried[sequence], token_ids = outputs[CARRIED].copy(), self._head.token_ids
        best, confidence = likeliest(outputs[LOGITS][0, : len(token_ids)])
        return DraftToken(int(token_ids[best]), confidence)
