"""The strategy `vmm`: buffers lie in reserved addresses, and only the granules that they use have memory."""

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
    handle: Any
    nbytes: int
    taken: Spans = field(default_factory=Spans)  # by buffers, with their room to grow
    mapped: Spans = field(default_factory=Spans)


@dataclass
class _Place:
    arena: _Arena
    start: int
    end: int  # of the bytes in use
    limit: int  # of the room to grow


class Vmm(Strategy):
    _allocator: VirtualAllocator

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arenas: list[_Arena] = []
        self._places: dict[Buffer, _Place] = {}

    def allocate(self, nbytes: int, may_grow_to: int, layout: Hashable) -> Buffer:
        place = self._find_place(self._padded(nbytes), self._padded(max(nbytes, may_grow_to)))
        buffer = Buffer(handle=place.arena.handle, offset=place.start, nbytes=nbytes)
        place.arena.taken.add(place.start, place.limit)
        self._places[buffer] = place
        try:
            self._map(place)
        except BaseException:
            self.free(buffer)
            raise
        return buffer

    def grow(self, buffer: Buffer, nbytes: int) -> bool:
        place = self._places[buffer]
        earlier, end = place.end, place.start + self._padded(nbytes)
        if end > place.limit:
            return False
        place.end = end
        try:
            self._map(place)
        except BaseException:
            place.end = earlier
            raise
        return True

    def free(self, buffer: Buffer) -> None:
        place = self._places.pop(buffer)
        place.arena.taken.remove(place.start, place.limit)

    def trim(self) -> None:
        self._allocator.synchronize()
        needed = {arena: Spans() for arena in self._arenas}
        for place in self._places.values():
            needed[place.arena].add(*self._granules(place))
        for arena, spans in needed.items():
            for start, stop in self._calls([idle for run in arena.mapped for idle in spans.gaps(*run)]):
                self._allocator.unmap(arena.handle, start, stop - start)
                arena.mapped.remove(start, stop)
                self._ledger.reserve(start - stop)
            if not any(spans):
                self._arenas.remove(arena)
                self._allocator.release(arena.handle, arena.nbytes)

    def footprint(self, sizes: Sequence[int]) -> int:
        return round_up(sum(map(self._padded, sizes)), self._allocator.granularity)

    def _find_place(self, nbytes: int, room: int) -> _Place:
        for arena in self._arenas:
            for start, stop in arena.taken.gaps(0, arena.nbytes):  # the lowest is the likeliest to be mapped
                if stop - start >= room:
                    return _Place(arena, start, start + nbytes, start + room)
        for size in (max(room, self._allocator.free_bytes()), room):
            try:
                return _Place(self._reserve(size), 0, nbytes, room)
            except OutOfMemory:
                if size == nbytes:
                    raise
        log.info("addresses are rationed, so a buffer will move when it grows")
        return self._find_place(nbytes, nbytes)

    def _reserve(self, nbytes: int) -> _Arena:
        nbytes = round_up(nbytes, self._allocator.granularity)
        self._arenas.append(_Arena(self._allocator.reserve(nbytes), nbytes))
        return self._arenas[-1]

    def _map(self, place: _Place) -> None:
        missing = place.arena.mapped.gaps(*self._granules(place))
        if missing and self._ledger.would_hoard(sum(stop - start for start, stop in missing)):
            self.trim()
        for start, stop in self._calls(missing):
            self._allocator.map(place.arena.handle, start, stop - start)
            place.arena.mapped.add(start, stop)
            self._ledger.reserve(stop - start)

    def _granules(self, place: _Place) -> tuple[int, int]:
        granule = self._allocator.granularity
        return place.start - place.start % granule, round_up(place.end, granule)

    def _calls(self, runs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        for start, stop in runs:
            size = stop - start if self._allocator.splits_mappings else self._allocator.granularity
            yield from ((offset, offset + size) for offset in range(start, stop, size))
