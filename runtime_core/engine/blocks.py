"""Which KV blocks belong to which sequence."""

import logging
import sys
from typing import Protocol

from runtime_core.engine.prefixes import PrefixCache
from runtime_core.engine.sequence import Sequence
from runtime_core.errors import DeviceError, cause_of
from runtime_core.timeline import Timeline

_FIRST_TOKENS = 256


class Storage(Protocol):
    block_size: int
    max_blocks: int
    timeline: Timeline

    def grow(self, blocks: int) -> None: ...


class Blocks:
    """Hands out block numbers: from the free list, then by doubling the storage, then from the prefix cache.

    Block 0 is padding and is never given. At most `cached_tokens` stay in blocks that nobody holds.
    """

    def __init__(self, storage: Storage, cached_tokens: int = 0) -> None:
        self._storage, self._block_size, self.timeline = storage, storage.block_size, storage.timeline
        self._prefixes, self._most_idle = PrefixCache(self._block_size), -(-cached_tokens // self._block_size)
        self._free: list[int] = []
        self._refused = sys.maxsize  # a size that failed is not tried again until some sequence has ended
        self.total, self.refusal = 0, ""

    @property
    def cached(self) -> int:
        return len(self._prefixes.idle)

    @property
    def used(self) -> int:
        return self.total - len(self._free) - self.cached

    def reserve(self, sequence: Sequence) -> bool:
        """Give the sequence room for all its tokens, or nothing."""
        arriving = not sequence.blocks
        if arriving and self._most_idle:
            self._prefixes.claim(sequence)
        needed = -(-len(sequence.tokens) // self._block_size) - len(sequence.blocks)
        if needed > len(self._free) and not self._make_room(needed):
            if arriving:
                self._take_back(sequence)
            return False
        for _ in range(needed):
            sequence.blocks.append(self._free.pop())
        return True

    def publish(self, sequence: Sequence) -> None:
        if self._most_idle:
            self._free += self._prefixes.publish(sequence)

    def private(self, sequence: Sequence) -> list[int]:
        return [block for block in sequence.blocks if block not in self._prefixes]

    def release(self, sequence: Sequence) -> None:
        self._take_back(sequence)
        self._refused = sys.maxsize

    def _take_back(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            (self._prefixes.release if block in self._prefixes else self._free.append)(block)
        del sequence.blocks[:]
        sequence.computed = sequence.published = 0
        while self.cached > self._most_idle:
            self._free.append(self._prefixes.evict())

    def _make_room(self, needed: int) -> bool:
        keeping_prefixes = self.total + needed - len(self._free)
        least, most = keeping_prefixes - self.cached, self._storage.max_blocks - 1
        if least > most:
            return False
        doubled = max(keeping_prefixes, 2 * self.total, _FIRST_TOKENS // self._block_size)
        # A refusal costs the device its cached executables, so after one it grows only when it must.
        sizes = (min(most, doubled), min(most, keeping_prefixes), least)
        if not (self.refusal and least <= self.total) and not any(map(self._grow, sizes)):
            return False
        while len(self._free) < needed:
            self._free.append(self._prefixes.evict())
        return True

    def _grow(self, total: int) -> bool:
        if total <= self.total or total >= self._refused:
            return total <= self.total
        try:
            self._storage.grow(total + 1)
        except DeviceError as error:
            self._refused, self.refusal = total, cause_of(error)
            self.timeline.note(logging.INFO, "engine", "refused growth", self.refusal, blocks=total)
            return False
        self.timeline.note(logging.DEBUG, "engine", "grow", f"KV has {total} blocks of {self._block_size} tokens")
        self._free[:0] = range(total, self.total, -1)  # behind the blocks whose pages are already in use
        self.total = total
        return True
