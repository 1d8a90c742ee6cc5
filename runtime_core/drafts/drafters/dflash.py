"""DFlash: one pass makes a round's guesses, which are handed out one by one."""

import numpy as np

from runtime_core.drafts.drafters.base import DraftToken, likeliest
from runtime_core.drafts.drafters.head import HeadDrafter, Rows
from runtime_core.drafts.heads import DFlash
from runtime_core.drafts.heads.dflash import IN_BLOCK, SELECTION
from runtime_core.engine.sequence import Sequence
from runtime_core.errors import Error
from runtime_core.graph import LOGITS, Outputs
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import FULL


class DFlashDrafter(HeadDrafter):
    _head: DFlash

    def __init__(self, scheduler: Scheduler, head: DFlash) -> None:
        super().__init__(scheduler, head)
        self._block_size = min(head.block_size, scheduler.limits.tokens - self._most_waiting)
        self._idle_rows = int(not head.predicts_from_anchor)
        self.run_length = max(1, self._block_size - self._idle_rows)
        self._blocks: dict[Sequence, Outputs] = {}

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        if not sequences[0].draft:
            self._blocks = {}
            shares = [self._with_block(each) for each in sequences if self._has_news(each)]
            return self._guesses([share for share in shares if share.wanted > 0])
        guesses = {}
        for sequence in sequences:
            try:
                if len(sequence.draft) < len(self._blocks[sequence][LOGITS]):
                    guesses[sequence] = self._next(sequence)
            except Error as error:
                self._warn(error)
        return guesses

    def _with_block(self, sequence: Sequence) -> Rows:
        head, rows = self._head, self._take(sequence)
        room = min(self._scheduler.context, len(sequence.tables[FULL].blocks) * self._scheduler.block_size)
        size = min(self._block_size, room - sequence.computed)
        rows.tokens += [sequence.tokens[-1], *(size - 1) * [head.mask_token]]
        rows.last_inputs, rows.wanted = {IN_BLOCK: np.ones((size, 1), np.float32)}, size - self._idle_rows
        return rows

    def _read(self, sequence: Sequence, outputs: Outputs) -> DraftToken:
        self._blocks[sequence] = {name: rows.copy() for name, rows in outputs.items()}
        return self._next(sequence)

    def _next(self, sequence: Sequence) -> DraftToken:
        selector, tokens = self._head.selector, self._head.token_ids
        block, row = self._blocks[sequence], len(sequence.draft)
        scores = block[LOGITS][row, : len(tokens)]
        if selector:
            best = np.argpartition(scores, -selector.top_k)[-selector.top_k :]
            before = np.minimum((sequence.draft or sequence.tokens)[-1:], selector.predecessors.rows - 1)
            tokens, blend = tokens[best], selector.predecessors.to_float(before)[0] * block[SELECTION][row]
            scores = scores[best] + selector.successors.to_float(tokens) @ blend
        index, confidence = likeliest(scores)
        return DraftToken(int(tokens[index]), confidence)
