"""A contiguous copy of the running sequence's paged KV, since a static model cannot read block tables."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import State, host_view, map_memory
from runtime_core.graph import ops

Slots = NDArray[np.int32]


def cache_name(index: int) -> str:
    return f"past.{index}"


class Past:
    """Holds the copy, and remembers the KV slot that each position came from.

    Every write to KV passes through `append`, so a position stays valid for as long as its slot is the same.
    """

    def __init__(self, caches: Sequence[ops.KVWrite], context: int, kv_type: type) -> None:
        self.context = context
        shapes = [(1, cache.heads, context, cache.head_size) for cache in caches for _ in ("keys", "values")]
        self.arrays: list[NDArray[Any]] = [  # whole pages, which the NPU reads in place
            np.ndarray(shape, kv_type, map_memory(math.prod(shape) * np.dtype(kv_type).itemsize)) for shape in shapes
        ]
        self._slots: Slots = np.zeros(0, np.int32)  # the slot that each position was copied from

    def forget(self) -> None:
        """Mark every position as stale, so that the next `load` copies them all."""
        self._slots = np.full_like(self._slots, -1)

    def load(self, state: State, slots: Slots) -> None:
        """Make the copy hold the KV in `slots`. Only the positions from the first changed slot on are copied."""
        shared = min(len(slots), len(self._slots))
        unchanged = slots[:shared] == self._slots[:shared]
        same = int(np.append(unchanged, False).argmin())  # the length of the common prefix
        if same < max(len(slots), len(self._slots)):
            for index, array in enumerate(self.arrays):
                array[0, :, same : len(slots)] = self._paged(state, index)[slots[same:]].swapaxes(0, 1)
                array[0, :, len(slots) : len(self._slots)] = 0  # a stale NaN would get through the mask
        self._slots = slots

    def append(self, state: State, slots: Slots, rows: Sequence[NDArray[Any]]) -> None:
        """Write a step's new keys and values to the end of the copy, and to their `slots` in the paged buffers."""
        start = len(self._slots)
        self._slots = np.append(self._slots, slots)
        for index, (array, new) in enumerate(zip(self.arrays, rows, strict=True)):
            array[0, :, start : start + len(slots)] = new[0, :, : len(slots)]
            self._paged(state, index)[slots] = new[0, :, : len(slots)].swapaxes(0, 1)

    def _paged(self, state: State, index: int) -> NDArray[Any]:
        _, heads, _, size = self.arrays[index].shape
        return host_view(state[cache_name(index)]).view(self.arrays[index].dtype).reshape(-1, heads, size)
