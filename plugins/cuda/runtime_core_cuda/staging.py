"""A step's way to the device and back: through fixed buffers, so that a graph can hold the copies."""

import contextlib
import ctypes
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Limits, MemoryPool, Shape
from runtime_core.graph import Graph, Node, Outputs, Step, ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import BLOCK_TOKENS, SHORT_STEP, rows_of
from runtime_core_cuda.vendor.gpu import Gpu
from runtime_core_cuda.vendor.memory import address_of

_GROUPS = (("slots", "block_tables"), ("window_slots", "window_tables"))  # of KV buffers, and their arrays


class Staging:
    """Pinned memory, and the device's copy of a step's arrays. The block tables make its size depend on the context."""

    def __init__(self, gpu: Gpu, pool: MemoryPool, graph: Graph, limits: Limits, context: int) -> None:
        self.gpu, self.graph, self.context = gpu, graph, context
        self.table_width = -(-context // BLOCK_TOKENS)
        self.groups = _GROUPS[: 1 + bool(graph.windows)]
        words = sum(self.lengths(Shape(limits.tokens, limits.sequences, limits.tokens, ())).values())
        with contextlib.ExitStack() as self._held:
            buffer = pool.allocate(4 * words)
            self._held.callback(pool.free, buffer)
            self.address, self.words = address_of(buffer), self._pinned((words,), np.int32)
            self.inputs = {
                node: self._pinned((limits.tokens, node.width), np.float32) for node in graph.find(ops.Input)
            }
            self.outputs = {name: self._pinned(*_layout(node, SHORT_STEP)) for name, node in graph.outputs.items()}
            self._held = self._held.pop_all()

    def lengths(self, shape: Shape) -> dict[str, int]:
        lengths = {"sequences": 1, "tokens": shape.tokens, "positions": shape.tokens, "rows": shape.rows}
        lengths |= {"starts": shape.sequences + 1, "past_lengths": shape.sequences}
        for slots, tables in self.groups:
            lengths |= {slots: shape.tokens, tables: shape.sequences * self.table_width}
        return lengths

    def close(self) -> None:
        self._held.close()

    def _pinned(self, shape: tuple[int, ...], kind: type) -> NDArray[Any]:
        nbytes = 4 * int(np.prod(shape))
        address = self.gpu.allocate_pinned(nbytes)
        self._held.callback(self.gpu.free_pinned, address)
        return np.ndarray(shape, kind, memoryview((ctypes.c_byte * nbytes).from_address(address)))


class Frame:
    """The staging as steps of one shape use it. `values` says where the graph's nodes lie on the device."""

    def __init__(self, staging: Staging, shape: Shape, values: Mapping[Hashable, int]) -> None:
        self.staging, self.shape, self._values = staging, shape, values
        self.arrays = structs.Step(table_width=staging.table_width)
        self._views: dict[str, NDArray[np.int32]] = {}
        self._words = 0
        for name, length in staging.lengths(shape).items():
            setattr(self.arrays, name, staging.address + 4 * self._words)
            self._views[name] = staging.words[self._words : self._words + length]
            self._words += length

    def fill(self, step: Step) -> None:
        """Padding rows take token 0 and have no slot, so they write nothing to KV."""
        views, width = self._views, self.staging.table_width
        views["sequences"][0] = len(step.past_lengths)
        for name in ("tokens", "positions", "rows", "starts", "past_lengths"):
            given = getattr(step, name)
            views[name][: len(given)], views[name][len(given) :] = given, 0
        for windowed, (slots_name, tables_name) in enumerate(self.staging.groups):
            tables = step.tables(windowed=bool(windowed))[:, :width]
            slots = step.new_slots(BLOCK_TOKENS, windowed=bool(windowed))
            views[slots_name][: len(slots)], views[slots_name][len(slots) :] = slots, -1
            views[tables_name].reshape(-1, width)[: len(tables), : tables.shape[1]] = tables
        for node, pinned in self.staging.inputs.items():
            pinned[: len(step.inputs[node.name])] = step.inputs[node.name]

    def upload(self) -> None:
        gpu = self.staging.gpu
        gpu.copy(self.staging.address, self.staging.words.ctypes.data, 4 * self._words)
        for node, pinned in self.staging.inputs.items():
            if rows := rows_of(node, self.shape):
                gpu.copy(self._values[node], pinned.ctypes.data, pinned[:rows].nbytes)

    def download(self) -> Outputs:
        """Where each output will be. Pinned memory is scarce, so long ones go to ordinary memory."""
        outputs: Outputs = {}
        for name in self.shape.outputs:
            node = self.staging.graph.outputs[name]
            rows = rows_of(node, self.shape)
            pinned = self.staging.outputs[name]
            outputs[name] = pinned[:rows] if rows <= len(pinned) else np.empty(*_layout(node, rows))
            if rows:
                self.staging.gpu.copy(outputs[name].ctypes.data, self._values[node], outputs[name].nbytes)
        return outputs

    def unpadded(self, outputs: Outputs, step: Step) -> Outputs:
        """As copies: an array that outlived the pinned memory would crash whoever looked at it."""
        nodes = self.staging.graph.outputs
        return {
            name: np.require(values[: len(step.rows if nodes[name].selected else step.tokens)], requirements="O")
            for name, values in outputs.items()
        }


def _layout(node: Node, rows: int) -> tuple[tuple[int, ...], type]:
    return ((rows,), np.int32) if isinstance(node, ops.Argmax) else ((rows, node.width), np.float32)
