"""Bookkeeping of address ranges, for the `vmm` pool and for scratch planning."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator


class Spans:
    """A set of addresses, kept as sorted ranges that do not touch. Iterating gives each as (start, stop)."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # starts and stops, alternating

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def add(self, start: int, stop: int) -> None:
        self._set(start, stop, inside=True)

    def remove(self, start: int, stop: int) -> None:
        self._set(start, stop, inside=False)

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the ranges between `start` and `stop` that are not in the set."""
        first, last = bisect_right(self._edges, start), bisect_left(self._edges, stop)
        edges = [start, *self._edges[first:last], stop][first % 2 :]  # without `start` if that is in the set
        return list(zip(edges[::2], edges[1::2], strict=False))

    def _set(self, start: int, stop: int, *, inside: bool) -> None:
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, stop)
        # An odd index lies inside a range. An end of the new range is an edge only where membership changes there.
        self._edges[first:last] = [edge for edge, index in ((start, first), (stop, last)) if index % 2 != inside]
