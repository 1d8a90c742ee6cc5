"""The drafter for an ordinary small model, which has KV and a prefix cache of its own."""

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

# Computing more tokens than this for one guess is catching up. After a round the draft is at most two tokens behind.
_CATCH_UP_TOKENS = 4


class ModelDrafter(GraphDrafter):
    """Runs the draft model on a sequence only when a guess is wanted, so a draft that is not in use costs nothing."""

    def __init__(
        self, scheduler: Scheduler, *, vocab_size: int, trained_context: int, prefix_cache_tokens: int | None
    ) -> None:
        super().__init__(scheduler)
        self._vocab_size = vocab_size
        self._trained_context = trained_context
        self._prefix_cache_tokens = prefix_cache_tokens
        self._copies: dict[Sequence, _DraftSequence] = {}

    def reset(self, context: int, tokens: ByGroup) -> None:
        capacity = self._scheduler.kv_capacity(max_tokens=tokens)
        context = min(context, self._trained_context, self._scheduler.default_context, capacity.longest_context())
        self._copies.clear()
        self._blocks = reset_kv(self._scheduler, capacity, context, self._prefix_cache_tokens)

    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        batch = self._next_batch(sequences)
        guesses = self._run(batch) if batch else {}
        self.catching_up = any(count > _CATCH_UP_TOKENS for _, count in batch)
        return {sequence: guesses[copy] for sequence in sequences if (copy := self._copies[sequence]) in guesses}

    def keep_only(self, running: Container[Sequence]) -> None:
        for sequence in [each for each in self._copies if each not in running]:
            self._blocks.release(self._copies.pop(sequence))

    def _next_batch(self, sequences: list[Sequence]) -> Batch:
        """Pick the tokens of a single step, so that catching up with a long prompt never stalls decoding for long."""
        batch: Batch = []
        limits = self._scheduler.limits
        budget = limits.tokens
        for sequence in sequences:
            if sequence not in self._copies:
                self._copies[sequence] = _DraftSequence(sequence)
            copy = self._copies[sequence]
            copy.follow(sequence.draft)
            # A target's vocabulary may be padded beyond the draft's.
            in_vocabulary = max(copy.tokens[copy.computed :], default=0) < self._vocab_size
            copy.finished |= copy.length > self._scheduler.context or not in_vocabulary
            if budget and len(batch) < limits.sequences and not copy.finished and self._blocks.reserve(copy):
                count = min(copy.ready, budget)
                batch.append((copy, count))
                budget -= count
        return batch

    def _run(self, batch: Batch) -> dict[Sequence, DraftToken]:
        """Run one step, and return a guess for each sequence that the draft model has now caught up with."""
        step, row_ends = build_step(batch)
        try:
            logits = self._scheduler.run(step)[LOGITS][:, : self._vocab_size]
        except Error as error:
            for copy, _ in batch:
                self._give_up(copy, error)
            return {}
        guesses = {}
        for (copy, count), end in zip(batch, row_ends, strict=True):
            copy.computed += count
            self._blocks.advance(copy, copy.computed - count, copy.settled(copy.computed))
            if copy.pending:
                continue
            try:
                guesses[copy] = likeliest(logits[end - 1])
            except Error as error:
                self._give_up(copy, error)
                continue
            if not copy.draft:
                self._blocks.publish(copy, copy.computed)
        return guesses

    def _give_up(self, copy: Sequence, error: Error) -> None:
        """Stop drafting for this sequence, which goes on without a draft."""
        self._warn(error)
        self._blocks.release(copy)
        copy.finished = True


class _DraftSequence(Sequence):
    """The draft model's copy of a sequence. It shares the original's list of tokens, but has its own KV blocks."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence.tokens, first_wanted=0, output=LOGITS)
        self._draft_start = 0  # the position of the first token of `draft`
        self._original = sequence

    @property
    def preamble(self) -> int:
        return self._original.preamble

    def follow(self, draft: list[int]) -> None:
        """Take over the original's `draft`, keeping the KV of earlier guesses that were right or are still open."""
        pairs = zip(self.draft, self.tokens[self._draft_start :] + draft, strict=False)
        right = next((index for index, (old, new) in enumerate(pairs) if old != new), len(self.draft))
        valid = self._draft_start + right
        self._draft_start = len(self.tokens)
        self.draft = list(draft)
        self.first_wanted = self.length - 1
        self.computed = min(self.computed, valid, self.first_wanted)

    def fit(self, context: int) -> None: ...

    def consume(self, rows: NDArray[Any]) -> None: ...

    def cancel(self) -> None: ...

    def fail(self, error: Error) -> None: ...
