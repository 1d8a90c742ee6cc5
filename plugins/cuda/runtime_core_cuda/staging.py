"""Copies a step's arrays to the GPU and its outputs back, through fixed buffers that a CUDA graph can refer to."""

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

# The names of the slots and the block tables in `structs.Step`, for full and for sliding-window KV.
_GROUPS = (("slots", "block_tables"), ("window_slots", "window_tables"))


class Staging:
    """A program's transfer buffers: pinned host memory, and the GPU's copy of a step's int32 arrays.

    Their size depends on the context size, because they hold the block tables.
    """

    def __init__(self, gpu: Gpu, pool: MemoryPool, graph: Graph, limits: Limits, context: int) -> None:
        self.gpu = gpu
        self.graph = graph
        self.context = context
        self.table_width = -(-context // BLOCK_TOKENS)
        self.groups = _GROUPS if graph.windows else _GROUPS[:1]
        largest = Shape(limits.tokens, limits.sequences, limits.tokens, ())
        words = sum(self.lengths(largest).values())
        with contextlib.ExitStack() as self._cleanup:
            buffer = pool.allocate(4 * words)
            self._cleanup.callback(pool.free, buffer)
            self.address = address_of(buffer)
            self.words = self._allocate_pinned((words,), np.int32)
            self.inputs = {
                node: self._allocate_pinned((limits.tokens, node.width), np.float32) for node in graph.find(ops.Input)
            }
            self.outputs = {
                name: self._allocate_pinned(*_shape_and_dtype(node, SHORT_STEP)) for name, node in graph.outputs.items()
            }
            self._cleanup = self._cleanup.pop_all()

    def lengths(self, shape: Shape) -> dict[str, int]:
        """The length of each array of `structs.Step` for steps of this shape, in the order of their layout."""
        lengths = {"sequences": 1, "tokens": shape.tokens, "positions": shape.tokens, "rows": shape.rows}
        lengths |= {"starts": shape.sequences + 1, "past_lengths": shape.sequences}
        for slots, tables in self.groups:
            lengths |= {slots: shape.tokens, tables: shape.sequences * self.table_width}
        return lengths

    def close(self) -> None:
        self._cleanup.close()

    def _allocate_pinned(self, shape: tuple[int, ...], kind: type) -> NDArray[Any]:
        nbytes = 4 * int(np.prod(shape))
        address = self.gpu.allocate_pinned(nbytes)
        self._cleanup.callback(self.gpu.free_pinned, address)
        return np.ndarray(shape, kind, memoryview((ctypes.c_byte * nbytes).from_address(address)))


class Frame:
    """The layout of the staging buffers for steps of one shape. `values` gives each node's address on the GPU."""

    def __init__(self, staging: Staging, shape: Shape, values: Mapping[Hashable, int]) -> None:
        self.staging = staging
        self.shape = shape
        self._addresses = values
        self.arrays = structs.Step(table_width=staging.table_width)
        self._views: dict[str, NDArray[np.int32]] = {}
        self._word_count = 0
        for name, length in staging.lengths(shape).items():
            setattr(self.arrays, name, staging.address + 4 * self._word_count)
            self._views[name] = staging.words[self._word_count : self._word_count + length]
            self._word_count += length

    def fill(self, step: Step) -> None:
        """Copy a step into pinned memory. Padding rows get token 0 and slot -1, so they write nothing to KV."""
        views = self._views
        width = self.staging.table_width
        views["sequences"][0] = len(step.past_lengths)
        for name in ("tokens", "positions", "rows", "starts", "past_lengths"):
            given = getattr(step, name)
            views[name][: len(given)] = given
            views[name][len(given) :] = 0
        for windowed, (slots_name, tables_name) in enumerate(self.staging.groups):
            tables = step.tables(windowed=bool(windowed))[:, :width]
            slots = step.new_slots(BLOCK_TOKENS, windowed=bool(windowed))
            views[slots_name][: len(slots)] = slots
            views[slots_name][len(slots) :] = -1
            views[tables_name].reshape(-1, width)[: len(tables), : tables.shape[1]] = tables
        for node, pinned in self.staging.inputs.items():
            pinned[: len(step.inputs[node.name])] = step.inputs[node.name]

    def upload(self) -> None:
        gpu = self.staging.gpu
        gpu.copy(self.staging.address, self.staging.words.ctypes.data, 4 * self._word_count)
        for node, pinned in self.staging.inputs.items():
            if rows := rows_of(node, self.shape):
                gpu.copy(self._addresses[node], pinned.ctypes.data, pinned[:rows].nbytes)

    def download(self) -> Outputs:
        """Queue the copies of the outputs to the host, and return the arrays that they will fill.

        Pinned memory is scarce, so an output with many rows goes to ordinary memory.
        """
        outputs: Outputs = {}
        for name in self.shape.outputs:
            node = self.staging.graph.outputs[name]
            rows = rows_of(node, self.shape)
            pinned = self.staging.outputs[name]
            outputs[name] = pinned[:rows] if rows <= len(pinned) else np.empty(*_shape_and_dtype(node, rows))
            if rows:
                self.staging.gpu.copy(outputs[name].ctypes.data, self._addresses[node], outputs[name].nbytes)
        return outputs

    def unpadded(self, outputs: Outputs, step: Step) -> Outputs:
        """Return the step's real rows of each output, in arrays that own their memory.

        A view of pinned memory would crash the process if it were read after that memory is freed.
        """
        nodes = self.staging.graph.outputs
        return {
            name: np.require(values[: len(step.rows if nodes[name].selected else step.tokens)], requirements="O")
            for name, values in outputs.items()
        }


def _shape_and_dtype(node: Node, rows: int) -> tuple[tuple[int, ...], type]:
    return ((rows,), np.int32) if isinstance(node, ops.Argmax) else ((rows, node.width), np.float32)
