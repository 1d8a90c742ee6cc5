"""An ordinary small model as the drafter, with KV and a prefix cache of its own."""

from collections.abc import Container
from typing import Any

from numpy.typing import NDArray

from runtime_core.drafts.drafters.base import DraftToken, GraphDrafter, likeliest
from runtime_core.engine.batch_scheduler import Batch
from runtime_core.engine.kv.block_manager import reset_kv
from runtime_core.engine.sequence import Sequence
from runtime_core.engine.steps import build_step
from runtime_core.errors import Error
from runtime_core.graph import LOGITS
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import ByGroup

_LONG_BEHIND = 4  # tokens; after a round it is at most two behind


class ModelDrafter(GraphDrafter):
    """It computes a sequence's tokens only when a guess is wanted, so a draft that is not in use costs nothing."""

    def __init__(
        self, scheduler: Scheduler, *, vocab_size: int, trained_context: int, prefix_cache_tokens: int | None
    ) -> None:
        super().__init__(scheduler)
        self._vocab_size, self._trained_context = vocab_size, trained_context
        self._prefix_cache_tokens = prefix_cache_tokens
        self._shadows: dict[Sequence, _Shadow] = {}

    def reset(self, context: int, tokens: ByGroup) -> None:
        capacity = self._scheduler.kv_capacity(max_tokens=tokens)
        context = min(context, self._trained_context, self._scheduler.default_context, capacity.longest_context())
        self._shadows.clear()
        self._blocks = reset_kv(self._scheduler, capacity, context, self._prefix_cache_tokens)

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        batch = self._batch(sequences)
        guesses = self._run(batch) if batch else {}
        self.catching_up = any(count > _LONG_BEHIND for _, count in batch)
        return {sequence: guesses[shadow] for sequence in sequences if (shadow := self._shadows[sequence]) in guesses}

    def keep_only(self, running: Container[Sequence]) -> None:
        for sequence in [each for each in self._shadows if each not in running]:
            self._blocks.release(self._shadows.pop(sequence))

    def _batch(self, sequences: list[Sequence]) -> Batch:
        """One step at most, so that catching up with a long prompt holds nobody up for long."""
        batch: Batch = []
        budget, limits = self._scheduler.limits.tokens, self._scheduler.limits
        for sequence in sequences:
            if sequence not in self._shadows:
                self._shadows[sequence] = _Shadow(sequence)
            shadow = self._shadows[sequence]
            shadow.follow(sequence.draft)
            # A target's vocabulary may be padded beyond the draft's.
            known = max(shadow.tokens[shadow.computed :], default=0) < self._vocab_size
            shadow.finished |= shadow.length > self._scheduler.context or not known
            if budget and len(batch) < limits.sequences and not shadow.finished and self._blocks.reserve(shadow):
                batch.append((shadow, min(shadow.pending, budget)))
                budget -= batch[-1][1]
        return batch

    def _run(self, batch: Batch) -> dict[Sequence, DraftToken]:
        step, row_ends = build_step(batch)
        try:
            logits = self._scheduler.run(step)[LOGITS][:, : self._vocab_size]
        except Error as error:
            for shadow, _ in batch:
                self._give_up(shadow, error)
            return {}
        guesses = {}
        for (shadow, count), end in zip(batch, row_ends, strict=True):
            shadow.computed += count
            if shadow.pending:
                continue
            try:
                guesses[shadow] = likeliest(logits[end - 1])
            except Error as error:
                self._give_up(shadow, error)
                continue
            if not shadow.draft:
                self._blocks.publish(shadow, shadow.computed)
        return guesses

    def _give_up(self, shadow: Sequence, error: Error) -> None:
        self._warn(error)
        self._blocks.release(shadow)
        shadow.finished = True


class _Shadow(Sequence):
    """A sequence as the draft model has computed it. The two share one list of tokens."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence.tokens, first_wanted=0, output=LOGITS)
        self._settled = 0  # where its draft began

    def follow(self, draft: list[int]) -> None:
        """Keep the KV of the guesses that turned out right, or are still open."""
        pairs = zip(self.draft, self.tokens[self._settled :] + draft, strict=False)
        right = next((index for index, (old, new) in enumerate(pairs) if old != new), len(self.draft))
        valid, self._settled, self.draft = self._settled + right, len(self.tokens), list(draft)
        self.first_wanted = self.length - 1
        self.computed = min(self.computed, valid, self.first_wanted)

    def fit(self, context: int) -> None: ...

    def consume(self, rows: NDArray[Any]) -> None: ...

    def cancel(self) -> None: ...

    def fail(self, error: Error) -> None: ...
