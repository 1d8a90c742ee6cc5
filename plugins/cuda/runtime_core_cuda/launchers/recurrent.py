"""Launches kernels/recurrent.cu."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import Launcher, Pass, ceil_div, threads_for
from runtime_core_cuda.storage import Storage
from runtime_core_cuda.vendor.memory import address_of

LARGEST_KEY = 256
_COLUMN_LANES = 8


class ConvolutionLauncher(Launcher):
    node: ops.CausalConv

    def __init__(self, node: ops.CausalConv, storage: Storage, tentative: int) -> None:
        self.node = node
        self._taps = np.uint64(storage.vector(node.taps))
        self._slot_floats = node.state_floats(tentative)

    def launch(self, current: Pass, rows: int) -> None:
        node = self.node
        slots = structs.Slots(address_of(current.state[node.name]), self._slot_floats)
        threads = threads_for(node.width)
        grid = (rows + current.shape.sequences, ceil_div(node.width, threads))
        inputs = (current.at(node.x), self._taps, node.taps.rows - 1, slots, current.arrays)
        current.gpu.launch("convolve", grid, threads, *inputs, current.at(node), node.width, rows)


class DeltaLauncher(Launcher):
    node: ops.GatedDelta

    def __init__(self, node: ops.GatedDelta, storage: Storage, tentative: int) -> None:
        self.node = node
        sizes = {name: getattr(node, name) for name in ("key_heads", "key_size", "value_heads", "value_size", "tiled")}
        self._struct = structs.Delta(rate=storage.vector(node.rate), bias=storage.vector(node.bias), **sizes)
        self._struct.slots.size = node.state_floats(tentative)

    def launch(self, current: Pass, rows: int) -> None:
        node, delta = self.node, self._struct
        delta.slots.floats = address_of(current.state[node.name])
        delta.qkv, delta.a, delta.b, delta.out = (current.scratch[each] for each in (node.qkv, node.a, node.b, node))
        threads = threads_for(_COLUMN_LANES * node.width, 128)
        grid = (current.shape.sequences, ceil_div(_COLUMN_LANES * node.width, threads))
        current.gpu.launch("delta_128" if node.key_size <= 128 else "delta_256", grid, threads, delta, current.arrays)
