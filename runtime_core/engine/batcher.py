"""Picks the tokens of each step. It sees only integers."""

import logging
from collections import deque

from runtime_core.backend import Limits
from runtime_core.engine.blocks import Blocks
from runtime_core.engine.sequence import Sequence
from runtime_core.errors import OutOfMemory

Batch = list[tuple[Sequence, int]]  # each with its number of tokens in the step


class Batcher:
    """Oldest first. Only the newest can be in mid-prompt, so every answer under way advances in every step."""

    def __init__(self, limits: Limits, blocks: Blocks) -> None:
        self._limits, self.blocks = limits, blocks
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()

    def next_batch(self) -> Batch:
        batch: Batch = []
        budget = self._limits.tokens
        while budget and (self._keep(len(batch)) if len(batch) < len(self.running) else self._admit()):
            sequence = self.running[len(batch)]
            count = min(sequence.pending, budget)
            batch.append((sequence, count))
            budget -= count
        return batch

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.blocks.release(sequence)

    def preempt_newest(self) -> None:
        """It keeps its tokens, and computes their KV again when there is room."""
        sequence = self.running.pop()
        self.blocks.release(sequence)
        self.waiting.appendleft(sequence)

    def _keep(self, index: int) -> bool:
        while index < len(self.running) and not self.blocks.reserve(self.running[index]):
            self.blocks.timeline.note(logging.INFO, "engine", "preempt", "KV is full, so the newest request waits")
            self.preempt_newest()
        return index < len(self.running)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._limits.sequences:
            return False
        sequence = self.waiting[0]
        if self.blocks.reserve(sequence):
            self.running.append(self.waiting.popleft())
            sequence.start()
            return True
        if not self.running:  # nobody is left to give way
            self.remove(sequence)
            cause = f"there is no memory for the KV of {len(sequence.tokens)} tokens"
            detail = self.blocks.refusal or "its budget is spent"
            sequence.fail(OutOfMemory(f"{cause} ({detail}); free some, or ask for less"))
        return False
