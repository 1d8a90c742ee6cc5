"""The block numbers of one of KV's groups of buffers."""

import logging
import sys
from array import array
from collections.abc import Iterable
from typing import Protocol

from runtime_core.engine.prefixes import PrefixCache
from runtime_core.errors import DeviceError
from runtime_core.scheduler import Counts
from runtime_core.timeline import Timeline

_FIRST_TOKENS = 256


class Storage(Protocol):
    block_size: int
    window: int
    max_blocks: Counts
    timeline: Timeline

    @property
    def window_span(self) -> int: ...

    def grow(self, blocks: Counts) -> None: ...


class Supply:
    """Hands out blocks from the free list, then by doubling the storage, then from the prefix cache.

    Block 0 is padding and is never given. At most `cached_tokens` stay in blocks that nobody holds.
    """

    def __init__(self, storage: Storage, cached_tokens: int, *, windowed: bool) -> None:
        self._storage, self._windowed = storage, windowed
        self.prefixes, self.most_idle = PrefixCache(), -(-cached_tokens // storage.block_size)
        self._free: list[int] = []
        self._refused = sys.maxsize
        self.total, self.refusal = 0, ""

    def stats(self) -> dict[str, int]:
        cached = len(self.prefixes.idle)
        return {
            "used_blocks": self.total - len(self._free) - cached,
            "cached_blocks": cached,
            "total_blocks": self.total,
        }

    def extend(self, table: "array[int]", length: int) -> bool:
        """Lengthen the table to that many blocks, or leave it."""
        needed = length - len(table)
        if needed > len(self._free) and not self._make_room(needed):
            return False
        for _ in range(needed):
            table.append(self._free.pop())
        return True

    def publish(self, key: bytes, own: int) -> int:
        """Where another sequence was first, this one moves to that block."""
        block = self.prefixes.hold(key, own)
        if block != own:
            self._free.append(own)
        return block

    def take_back(self, blocks: Iterable[int]) -> None:
        """Those that are cached will be evicted in this order."""
        for block in filter(None, blocks):
            (self.prefixes.release if block in self.prefixes else self._free.append)(block)
        while len(self.prefixes.idle) > self.most_idle:
            self._free.append(self.prefixes.evict())

    def allow_retry(self) -> None:
        """A size that failed is not tried again until this is called."""
        self._refused = sys.maxsize

    def _make_room(self, needed: int) -> bool:
        keeping_prefixes = self.total + needed - len(self._free)
        least, most = keeping_prefixes - len(self.prefixes.idle), self._storage.max_blocks[self._windowed] - 1
        if least > most:
            return False
        doubled = max(keeping_prefixes, 2 * self.total, _FIRST_TOKENS // self._storage.block_size)
        # A refusal costs the device its cached executables, so after one it grows only when it must.
        sizes = (min(most, doubled), min(most, keeping_prefixes), least)
        if not (self.refusal and least <= self.total) and not any(map(self._grow, sizes)):
            return False
        while len(self._free) < needed:
            self._free.append(self.prefixes.evict())
        return True

    def _grow(self, total: int) -> bool:
        if total <= self.total or total >= self._refused:
            return total <= self.total
        storage, name = self._storage, "windowed KV" if self._windowed else "KV"
        try:
            storage.grow(Counts(0, total + 1) if self._windowed else Counts(total + 1, 0))
        except DeviceError as error:
            self._refused, self.refusal = total, error.cause
            storage.timeline.note(logging.INFO, "engine", "refused growth", self.refusal, blocks=total)
            return False
        storage.timeline.note(
            logging.DEBUG, "engine", "grow", f"{name} has {total} blocks of {storage.block_size} tokens"
        )
        self._free[:0] = range(total, self.total, -1)  # behind the blocks whose pages are already in use
        self.total = total
        return True
