"""Continuous batching: picks the sequences and tokens of each step. This is the job of vLLM's `Scheduler`."""

import logging
from collections import deque

from runtime_core.backend import Limits
from runtime_core.engine.kv.block_manager import BlockManager
from runtime_core.engine.sequence import Sequence
from runtime_core.errors import OutOfMemory

Batch = list[tuple[Sequence, int]]  # each sequence with its number of tokens in the step

_MOST_LONG_PROMPTS = 4  # that are prefilled at once


class BatchScheduler:
    """Serves sequences oldest first, with chunked prefill and preemption.

    Every running sequence advances in every step, unless an image needs the room. A prompt that is longer than a step
    leaves half of the step to later prompts. While any sequence is decoding, a step takes at most
    `prefill_beside_decode` further prompt tokens, so that the answers keep flowing.
    """

    def __init__(self, limits: Limits, blocks: BlockManager, prefill_beside_decode: int | None = None) -> None:
        self.blocks = blocks
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._limits = limits
        self._prefill_beside_decode = prefill_beside_decode or limits.tokens

    def next_batch(self) -> Batch:
        """Pick the next step's tokens, and reserve their KV blocks."""
        self._reserve_for_the_running()
        counts = dict.fromkeys(self.running, 1)
        spare = self._limits.tokens - len(self.running)
        prefilling = [sequence for sequence in self.running if sequence.pending > 1]
        if len(prefilling) < len(self.running):
            spare = min(spare, self._prefill_beside_decode)
        long_prompts: list[Sequence] = []
        while spare and (sequence := prefilling.pop(0) if prefilling else self._admit(long_prompts)):
            share = spare
            if sequence.pending > self._limits.tokens:
                long_prompts.append(sequence)
                share = -(-spare // 2)
            had = counts.get(sequence, 0)
            counts[sequence] = min(sequence.ready, had + share)
            spare -= counts[sequence] - had
        if long_prompts:
            counts[long_prompts[0]] = min(long_prompts[0].ready, counts[long_prompts[0]] + spare)
        at_spans = [sequence for sequence in counts if sequence.spans and sequence.is_at_a_whole_span]
        return self._with_whole_spans(counts, at_spans) if at_spans else list(counts.items())

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.blocks.release(sequence)

    def preempt_newest(self) -> None:
        """Send the newest running sequence back to the queue. It keeps its tokens, and their KV is computed again."""
        sequence = self.running.pop()
        self.blocks.release(sequence)
        self.waiting.appendleft(sequence)

    def _with_whole_spans(self, counts: dict[Sequence, int], at_spans: list[Sequence]) -> Batch:
        """Give each of these sequences all of its span or nothing. The others share the rest, the shortest first."""
        batch = []
        spare = self._limits.tokens
        for sequence in dict.fromkeys([*at_spans, *sorted(counts, key=counts.__getitem__)]):
            count = sequence.ready if sequence in at_spans else min(counts[sequence], spare)
            if 0 < count <= spare:
                batch.append((sequence, count))
                spare -= count
        return batch

    def _reserve_for_the_running(self) -> None:
        index = 0
        while index < len(self.running):
            if self.blocks.reserve(self.running[index]):
                index += 1
            else:
                note = "KV is full, so the newest request waits"
                self.blocks.timeline.note(logging.INFO, "engine", "preempt", note)
                self.preempt_newest()

    def _admit(self, long_prompts: list[Sequence]) -> Sequence | None:
        """Start the next waiting sequence and return it, or return None if there is no room for it."""
        if not self.waiting or len(self.running) == self._limits.sequences or len(long_prompts) == _MOST_LONG_PROMPTS:
            return None
        prefixes = [leader.tokens[: leader.computed + leader.pending // 2] for leader in long_prompts]
        prefixes += filter(None, map(_first_fork, self.running))
        # A sequence that begins with one of these waits for the prefix cache to have it.
        ready = (each for each in self.waiting if not any(each.tokens[: len(start)] == start for start in prefixes))
        sequence = next(ready, None)
        if sequence and self.blocks.reserve(sequence):
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.start()
            return sequence
        if sequence and not self.running:  # no other sequence will ever free a block
            self.remove(sequence)
            detail = self.blocks.refusal or "its budget is spent"
            cause = f"there is no memory for the KV of {len(sequence.tokens)} tokens ({detail})"
            sequence.fail(OutOfMemory(cause, remedy="free some, or ask for less"))
        return None


def _first_fork(sequence: Sequence) -> list[int]:
    """The tokens before the first state that a prompt under way is saving for other prompts, if there is one."""
    forks = sequence.state.forks if sequence.state and sequence.pending > 1 else []
    return sequence.tokens[: min(forks, default=0)]
