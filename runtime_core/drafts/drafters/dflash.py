"""The drafter for DFlash, which makes all of a round's guesses in one pass of the head."""

import numpy as np

from runtime_core.drafts.drafters.base import DraftToken, likeliest
from runtime_core.drafts.drafters.head import HeadDrafter, HeadInput
from runtime_core.drafts.heads import DFlash
from runtime_core.drafts.heads.dflash import IN_BLOCK, SELECTION
from runtime_core.engine.sequence import Sequence
from runtime_core.errors import Error
from runtime_core.graph import LOGITS, Outputs
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import FULL


class DFlashDrafter(HeadDrafter):
    """Runs the head at a round's first `guess`, and answers the later calls from that pass's outputs.

    A block here is DFlash's, not a KV block: the sequence's last token (the anchor), followed by mask tokens.
    """

    _head: DFlash

    def __init__(self, scheduler: Scheduler, head: DFlash) -> None:
        super().__init__(scheduler, head)
        self._block_size = min(head.block_size, scheduler.limits.tokens - self._max_pending)
        self._rows_without_guess = 0 if head.predicts_from_anchor else 1  # the anchor's
        self.run_length = max(1, self._block_size - self._rows_without_guess)
        self._block_outputs: dict[Sequence, Outputs] = {}

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        if not sequences[0].draft:
            self._block_outputs = {}
            inputs = [self._input_with_block(each) for each in sequences if self._can_start_draft(each)]
            return self._guess_from([each for each in inputs if each.output_rows > 0])
        guesses = {}
        for sequence in sequences:
            try:
                if len(sequence.draft) < len(self._block_outputs[sequence][LOGITS]):
                    guesses[sequence] = self._next_guess(sequence)
            except Error as error:
                self._warn(error)
        return guesses

    def _input_with_block(self, sequence: Sequence) -> HeadInput:
        """The sequence's pending rows and then its block, which is cut short if its KV has no room for all of it."""
        reserved_tokens = len(sequence.tables[FULL].blocks) * self._scheduler.block_size
        room = min(self._scheduler.context, reserved_tokens) - sequence.computed
        size = min(self._block_size, room)
        rows = self._pending_input(sequence)
        rows.tokens += [sequence.tokens[-1], *(size - 1) * [self._head.mask_token]]
        rows.last_inputs = {IN_BLOCK: np.ones((size, 1), np.float32)}
        rows.output_rows = size - self._rows_without_guess
        return rows

    def _read(self, sequence: Sequence, outputs: Outputs) -> DraftToken:
        self._block_outputs[sequence] = {name: rows.copy() for name, rows in outputs.items()}
        return self._next_guess(sequence)

    def _next_guess(self, sequence: Sequence) -> DraftToken:
        """Pick a token from the block's next row. DFlash2 first rescores the best ones, given the token before."""
        outputs = self._block_outputs[sequence]
        row = len(sequence.draft)
        tokens = self._head.token_ids
        scores = outputs[LOGITS][row, : len(tokens)]
        if selector := self._head.selector:
            best = np.argpartition(scores, -selector.top_k)[-selector.top_k :]
            tokens = tokens[best]
            previous = np.minimum((sequence.draft or sequence.tokens)[-1:], selector.predecessors.rows - 1)
            query = selector.predecessors.to_float(previous)[0] * outputs[SELECTION][row]
            scores = scores[best] + selector.successors.to_float(tokens) @ query
        index, confidence = likeliest(scores)
        return DraftToken(int(tokens[index]), confidence)
