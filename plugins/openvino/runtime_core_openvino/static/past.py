"""The running sequence's KV, end to end as a static model takes it. The paged buffers stay the true store."""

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
    """Every write to KV passes through here, so the copy is right for as long as the slots are the same."""

    def __init__(self, caches: Sequence[ops.KVWrite], context: int, kv_type: type) -> None:
        self.context = context
        shapes = [(1, cache.heads, context, cache.head_size) for cache in caches for _ in ("keys", "values")]
        self.arrays: list[NDArray[Any]] = [  # whole pages, which the NPU reads in place
            np.ndarray(shape, kv_type, map_memory(math.prod(shape) * np.dtype(kv_type).itemsize)) for shape in shapes
        ]
        self._slots: Slots = np.zeros(0, np.int32)  # where each position was copied from

    def forget(self) -> None:
        self._slots = np.full_like(self._slots, -1)

    def load(self, state: State, slots: Slots) -> None:
        shared = min(len(slots), len(self._slots))
        same = int(np.append(slots[:shared] == self._slots[:shared], False).argmin())
        if same < max(len(slots), len(self._slots)):
            for index, array in enumerate(self.arrays):
                array[0, :, same : len(slots)] = self._paged(state, index)[slots[same:]].swapaxes(0, 1)
                array[0, :, len(slots) : len(self._slots)] = 0  # a mask cannot hide a NaN
        self._slots = slots

    def append(self, state: State, slots: Slots, rows: Sequence[NDArray[Any]]) -> None:
        start = len(self._slots)
        self._slots = np.append(self._slots, slots)
        for index, (array, new) in enumerate(zip(self.arrays, rows, strict=True)):
            array[0, :, start : start + len(slots)] = new[0, :, : len(slots)]
            self._paged(state, index)[slots] = new[0, :, : len(slots)].swapaxes(0, 1)

    def _paged(self, state: State, index: int) -> NDArray[Any]:
        _, heads, _, size = self.arrays[index].shape
        return host_view(state[cache_name(index)]).view(self.arrays[index].dtype).reshape(-1, heads, size)
