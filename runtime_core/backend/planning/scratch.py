"""Places short-lived values in one buffer, ahead of time, so that a step allocates nothing."""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from runtime_core.backend.memory.spans import Spans
from runtime_core.backend.memory.strategy import round_up

V = TypeVar("V", bound=Hashable)


def plan_scratch(
    uses: Sequence[Iterable[V]], nbytes: Callable[[V], int], *, alignment: int
) -> tuple[dict[V, int], int]:
    """Return each value's offset in the scratch buffer, and the buffer's size.

    `uses` lists, for each kernel launch in order, the values that it reads or writes. A value lives from its first use
    to its last, and values that are alive together never overlap. So list a graph's inputs in an entry at the start,
    and its outputs in one at the end.
    """
    steps = [list(dict.fromkeys(values)) for values in uses]
    last_use = {value: index for index, values in enumerate(steps) for value in values}
    places: dict[V, tuple[int, int]] = {}
    taken = Spans()
    for index, values in enumerate(steps):
        for value in values:
            if value not in places:
                size = round_up(max(1, nbytes(value)), alignment)
                start = next(start for start, stop in taken.gaps(0, sys.maxsize) if stop - start >= size)
                places[value] = start, start + size
                taken.add(*places[value])
        for value in values:
            if last_use[value] == index:
                taken.remove(*places[value])
    offsets = {value: start for value, (start, _) in places.items()}
    return offsets, max((stop for _, stop in places.values()), default=0)
