"""Picks the tokens of each step. It sees only integers."""

import logging
from collections import deque

from runtime_core.backend import Limits
from runtime_core.engine.blocks import Blocks
from runtime_core.engine.sequence import Sequence
from runtime_core.errors import OutOfMemory

Batch = list[tuple[Sequence, int]]  # each with its number of tokens in the step


_MOST_PROMPTS = 4  # under way at once, when later ones pass long ones


class Batcher:
    """Oldest first, but every sequence advances in every step, and a long prompt leaves half of a step to the others.

    Beside answers under way, a step takes at most `shared_tokens` of prompts, so that those answers keep flowing.
    """

    def __init__(self, limits: Limits, blocks: Blocks, shared_tokens: int | None = None) -> None:
        self._limits, self.blocks, self._shared_tokens = limits, blocks, shared_tokens or limits.tokens
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()

    def next_batch(self) -> Batch:
        self._reserve_for_the_running()
        counts, spare = dict.fromkeys(self.running, 1), self._limits.tokens - len(self.running)
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        if len(prompts) < len(self.running):
            spare = min(spare, self._shared_tokens)
        unfinished: list[Sequence] = []
        while spare and (sequence := prompts.pop(0) if prompts else self._admit(unfinished)):
            had, is_long = counts.get(sequence, 0), sequence.pending > self._limits.tokens
            counts[sequence] = min(sequence.pending, had + (-(-spare // 2) if is_long else spare))
            spare -= counts[sequence] - had
            unfinished += [sequence] if is_long else []
        if unfinished:
            counts[unfinished[0]] += spare
        return list(counts.items())

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.blocks.release(sequence)

    def preempt_newest(self) -> None:
        """It keeps its tokens, and computes their KV again when there is room."""
        sequence = self.running.pop()
        self.blocks.release(sequence)
        self.waiting.appendleft(sequence)

    def _reserve_for_the_running(self) -> None:
        index = 0
        while index < len(self.running):
            if self.blocks.reserve(self.running[index]):
                index += 1
            else:
                note = "KV is full, so the newest request waits"
                self.blocks.timeline.note(logging.INFO, "engine", "preempt", note)
                self.preempt_newest()

    def _admit(self, unfinished: list[Sequence]) -> Sequence | None:
        if not self.waiting or len(self.running) == self._limits.sequences or len(unfinished) == _MOST_PROMPTS:
            return None
        sequence = next((each for each in self.waiting if not any(_follows(each, long) for long in unfinished)), None)
        if sequence and self.blocks.reserve(sequence):
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.start()
            return sequence
        if sequence and not self.running:  # nobody is left to give way
            self.remove(sequence)
            cause = f"there is no memory for the KV of {len(sequence.tokens)} tokens"
            detail = self.blocks.refusal or "its budget is spent"
            sequence.fail(OutOfMemory(f"{cause} ({detail})", remedy="free some, or ask for less"))
        return None


def _follows(sequence: Sequence, leader: Sequence) -> bool:
    """Whether it begins alike for so long that it does better to wait for the prefix cache."""
    end = leader.computed + leader.pending // 2
    return sequence.tokens[:end] == leader.tokens[:end]
