"""The strategies `buffer` and `priority`. Each buffer is one raw allocation, which is kept for reuse once freed."""

import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runtime_core.backend.memory.allocator import Buffer
from runtime_core.backend.memory.strategy import Strategy

_MAX_IDLE_ALLOCATIONS = 256
_IDLE_SECONDS = 1.0  # longer than a step, so that what every step uses is never given back


@dataclass(eq=False)
class _Allocation:
    handle: Any
    nbytes: int
    layout: Hashable
    idle_since: float = 0.0


class PlainList(Strategy):
    """The strategy `buffer`: it reuses the first idle allocation that fits."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._idle: list[_Allocation] = []  # oldest first
        self._in_use: dict[Buffer, _Allocation] = {}

    def allocate(self, nbytes: int, may_grow_to: int, layout: Hashable) -> Buffer:
        size = self._padded(nbytes)
        most = size + size // 8  # a larger allocation is better kept for a larger buffer
        allocation = self._choose(each for each in self._idle if size <= each.nbytes <= most and each.layout == layout)
        if allocation:
            self._idle.remove(allocation)
        else:
            while self._idle and self._ledger.would_hoard(size):
                self._give_back(1)
            allocation = _Allocation(self._allocator.allocate_as(size, layout), size, layout)
            self._ledger.reserve(size)
        buffer = Buffer(handle=allocation.handle, nbytes=nbytes)
        self._in_use[buffer] = allocation
        return buffer

    def grow(self, buffer: Buffer, nbytes: int) -> bool:
        return self._padded(nbytes) <= self._in_use[buffer].nbytes

    def free(self, buffer: Buffer) -> None:
        allocation = self._in_use.pop(buffer)
        allocation.idle_since = time.monotonic()
        self._idle.append(allocation)
        self._give_back(len(self._idle) - _MAX_IDLE_ALLOCATIONS)

    def trim(self) -> None:
        self._give_back(len(self._idle))

    def footprint(self, sizes: Sequence[int]) -> int:
        padded = list(map(self._padded, sizes))
        return sum(padded) + max(padded, default=0)  # a buffer exists twice while it moves

    def _choose(self, fitting: Iterator[_Allocation]) -> _Allocation | None:
        return next(fitting, None)

    def _give_back(self, count: int) -> None:
        """Free the `count` allocations that have been idle longest."""
        if count > 0:
            self._allocator.synchronize()
        for _ in range(count):
            allocation = self._idle.pop(0)
            self._ledger.reserve(-allocation.nbytes)
            self._allocator.free(allocation.handle)


class Priority(PlainList):
    """The strategy `priority`: it reuses the smallest idle allocation that fits, and frees those that stay idle."""

    def allocate(self, nbytes: int, may_grow_to: int, layout: Hashable) -> Buffer:
        buffer = super().allocate(nbytes, may_grow_to, layout)
        long_ago = time.monotonic() - _IDLE_SECONDS
        self._give_back(sum(allocation.idle_since < long_ago for allocation in self._idle))
        return buffer

    def _choose(self, fitting: Iterator[_Allocation]) -> _Allocation | None:
        return min(fitting, key=lambda allocation: allocation.nbytes, default=None)
