"""Launches kernels/recurrent.cu and kernels/mamba.cu."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import Launcher, Pass, ceil_div, threads_for
from runtime_core_cuda.storage import Storage
from runtime_core_cuda.vendor.memory import address_of

LARGEST_COLUMN = 256  # of a head's state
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
        _launch_by_column("delta", node.key_size, node.width, delta, current)


class MambaLauncher(Launcher):
    node: ops.Mamba2

    def __init__(self, node: ops.Mamba2, storage: Storage, tentative: int) -> None:
        self.node = node
        sizes = {name: getattr(node, name) for name in ("heads", "head_size", "groups", "state_size")}
        vectors = {name: storage.vector(getattr(node, name)) for name in ("rate", "bias", "skip")}
        self._struct = structs.Mamba(**vectors, **sizes)
        self._struct.slots.size = node.state_floats(tentative)

    def launch(self, current: Pass, rows: int) -> None:
        node, mamba = self.node, self._struct
        mamba.slots.floats = address_of(current.state[node.name])
        mamba.xbc, mamba.dt, mamba.out = (current.scratch[each] for each in (node.xbc, node.dt, node))
        _launch_by_column("mamba", node.state_size, node.width, mamba, current)


def _launch_by_column(kernel: str, column_size: int, columns: int, struct: object, current: Pass) -> None:
    threads = threads_for(_COLUMN_LANES * columns, 128)
    grid = (current.shape.sequences, ceil_div(_COLUMN_LANES * columns, threads))
    current.gpu.launch(f"{kernel}_{128 if column_size <= 128 else 256}", grid, threads, struct, current.arrays)
