"""The strategy `vmm` (virtual memory management), in which buffers grow without moving."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime_core.backend.memory.allocator import Buffer, VirtualAllocator
from runtime_core.backend.memory.spans import Spans
from runtime_core.backend.memory.strategy import Strategy, round_up
from runtime_core.errors import OutOfMemory

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Arena:
    """One reservation of addresses, which holds many buffers."""

    handle: Any
    nbytes: int
    taken: Spans = field(default_factory=Spans)  # by buffers, with their room to grow
    mapped: Spans = field(default_factory=Spans)


@dataclass
class _Region:
    """Where a buffer lies in an arena."""

    arena: _Arena
    start: int
    end: int  # the end of the bytes in use
    limit: int  # the end of its room to grow


class Vmm(Strategy):
    """Reserves addresses for each buffer's largest size, and maps memory only behind the granules that it uses."""

    _allocator: VirtualAllocator

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arenas: list[_Arena] = []
        self._regions: dict[Buffer, _Region] = {}

    def allocate(self, nbytes: int, may_grow_to: int, layout: Hashable) -> Buffer:
        region = self._find_region(self._padded(nbytes), self._padded(max(nbytes, may_grow_to)))
        buffer = Buffer(handle=region.arena.handle, offset=region.start, nbytes=nbytes)
        region.arena.taken.add(region.start, region.limit)
        self._regions[buffer] = region
        try:
            self._map(region)
        except BaseException:
            self.free(buffer)
            raise
        return buffer

    def grow(self, buffer: Buffer, nbytes: int) -> bool:
        region = self._regions[buffer]
        old_end = region.end
        end = region.start + self._padded(nbytes)
        if end > region.limit:
            return False
        region.end = end
        try:
            self._map(region)
        except BaseException:
            region.end = old_end
            raise
        return True

    def free(self, buffer: Buffer) -> None:
        region = self._regions.pop(buffer)
        region.arena.taken.remove(region.start, region.limit)

    def trim(self) -> None:
        """Unmap the granules that no buffer uses, and release the arenas that have no buffer."""
        self._allocator.synchronize()
        needed = {arena: Spans() for arena in self._arenas}
        for region in self._regions.values():
            needed[region.arena].add(*self._granule_range(region))
        for arena, spans in needed.items():
            idle = [gap for run in arena.mapped for gap in spans.gaps(*run)]
            for start, stop in self._split_for_calls(idle):
                self._allocator.unmap(arena.handle, start, stop - start)
                arena.mapped.remove(start, stop)
                self._ledger.reserve(start - stop)
            if not any(spans):
                self._arenas.remove(arena)
                self._allocator.release(arena.handle, arena.nbytes)

    def footprint(self, sizes: Sequence[int]) -> int:
        return round_up(sum(map(self._padded, sizes)), self._allocator.granularity)

    def _find_region(self, nbytes: int, room: int) -> _Region:
        """Find `room` free addresses, in a new arena if need be. If the device refuses so many, settle for `nbytes`."""
        for arena in self._arenas:
            for start, stop in arena.taken.gaps(0, arena.nbytes):  # the lowest is the likeliest to be mapped
                if stop - start >= room:
                    return _Region(arena, start, start + nbytes, start + room)
        for size in (max(room, self._allocator.free_bytes()), room):
            try:
                return _Region(self._reserve(size), 0, nbytes, room)
            except OutOfMemory:
                if size == nbytes:
                    raise
        log.info("addresses are rationed, so a buffer will move when it grows")
        return self._find_region(nbytes, nbytes)

    def _reserve(self, nbytes: int) -> _Arena:
        nbytes = round_up(nbytes, self._allocator.granularity)
        self._arenas.append(_Arena(self._allocator.reserve(nbytes), nbytes))
        return self._arenas[-1]

    def _map(self, region: _Region) -> None:
        missing = region.arena.mapped.gaps(*self._granule_range(region))
        if missing and self._ledger.would_hoard(sum(stop - start for start, stop in missing)):
            self.trim()
        for start, stop in self._split_for_calls(missing):
            self._allocator.map(region.arena.handle, start, stop - start)
            region.arena.mapped.add(start, stop)
            self._ledger.reserve(stop - start)

    def _granule_range(self, region: _Region) -> tuple[int, int]:
        granule = self._allocator.granularity
        return region.start - region.start % granule, round_up(region.end, granule)

    def _split_for_calls(self, runs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Yield the range of each `map` or `unmap` call: whole runs, or single granules if mappings do not split."""
        for start, stop in runs:
            size = stop - start if self._allocator.splits_mappings else self._allocator.granularity
            yield from ((offset, offset + size) for offset in range(start, stop, size))
