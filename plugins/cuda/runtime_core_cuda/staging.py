"""Copies a step's arrays to the GPU and its outputs back, through fixed buffers that a CUDA graph can refer to."""

import contextlib
import ctypes
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Limits, MemoryPool, Shape, round_up
from runtime_core.graph import Graph, Node, Outputs, Recurrence, Step, ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import BLOCK_TOKENS, rows_of
from runtime_core_cuda.vendor.gpu import Gpu
from runtime_core_cuda.vendor.memory import address_of

# The names of the slots and the block tables in `structs.Step`, for full and for sliding-window KV.
_GROUPS = (("slots", "block_tables"), ("window_slots", "window_tables"))
_PINNED_BYTES = 2**24  # Pinned memory is scarce, so an output gets only this much, or else a row for each sequence.
_INPUT_ALIGNMENT = 32  # words


class Output(NamedTuple):
    value: Hashable  # its key among a frame's addresses
    like: Node  # it has as many rows as this node
    row: tuple[int, ...]  # one row's shape
    kind: type


class Staging:
    """A program's transfer buffers: pinned host memory, and the GPU's copy of a step's int32 arrays and `Input` rows.

    Those lie end to end, so that one copy uploads them all. The block tables make their size depend on the context's.
    """

    def __init__(
        self, gpu: Gpu, pool: MemoryPool, graph: Graph, outputs: Mapping[str, Output], limits: Limits, context: int
    ) -> None:
        self.gpu = gpu
        self.outputs = outputs
        self.is_recurrent = bool(graph.find(ops.Recurrent))
        self.context = context
        self.table_width = -(-context // BLOCK_TOKENS)
        self.groups = _GROUPS if graph.windows else _GROUPS[:1]
        largest = Shape(limits.tokens, limits.sequences, limits.tokens, ())
        self.inputs = graph.find(ops.Input)
        _, words = self.lay_out(largest)
        with contextlib.ExitStack() as self._cleanup:
            buffer = pool.allocate(4 * words)
            self._cleanup.callback(pool.free, buffer)
            self.address = address_of(buffer)
            self.words = self._allocate_pinned((words,), np.int32)
            self.pinned_outputs = {}
            a_row_each = 1 << (limits.sequences - 1).bit_length()  # as the fullest batch is padded
            for name, output in outputs.items():
                rows = min(limits.tokens, max(a_row_each, _PINNED_BYTES // (4 * math.prod(output.row))))
                self.pinned_outputs[name] = self._allocate_pinned((rows, *output.row), output.kind)
            self._cleanup = self._cleanup.pop_all()

    def lay_out(self, shape: Shape) -> tuple[dict[str | ops.Input, slice], int]:
        """The words of each array and each input in steps of this shape, and the number of words in all."""
        places: dict[str | ops.Input, slice] = {}
        end = 0
        for name, length in self._lengths(shape).items():
            places[name] = slice(end, end := end + length)
        for node in self.inputs:
            start = round_up(end, _INPUT_ALIGNMENT)
            places[node] = slice(start, end := start + rows_of(node, shape) * node.width)
        return places, end

    def close(self) -> None:
        self._cleanup.close()

    def _lengths(self, shape: Shape) -> dict[str, int]:
        """The length of each array of `structs.Step` for steps of this shape, in the order of their layout."""
        lengths = dict.fromkeys(("sequences", "token_count", "row_count"), 1)
        lengths |= {"tokens": shape.tokens, "positions": shape.tokens, "rows": shape.rows}
        lengths |= {"starts": shape.sequences + 1, "past_lengths": shape.sequences}
        lengths |= dict.fromkeys(Recurrence._fields if self.is_recurrent else (), shape.sequences)
        for slots, tables in self.groups:
            lengths |= {slots: shape.tokens, tables: shape.sequences * self.table_width}
        return lengths

    def _allocate_pinned(self, shape: tuple[int, ...], kind: type) -> NDArray[Any]:
        nbytes = 4 * math.prod(shape)
        address = self.gpu.allocate_pinned(nbytes)
        self._cleanup.callback(self.gpu.free_pinned, address)
        return np.ndarray(shape, kind, memoryview((ctypes.c_byte * nbytes).from_address(address)))


class Frame:
    """The layout of the staging buffers for steps of one shape. `addresses` says where each value is on the GPU."""

    def __init__(
        self, staging: Staging, shape: Shape, scratch: Mapping[Hashable, int], *, is_long_prefill: bool
    ) -> None:
        self.is_long_prefill = is_long_prefill
        self.staging = staging
        self.shape = shape
        self.arrays = structs.Step(table_width=staging.table_width)
        self._views: dict[str, NDArray[np.int32]] = {}
        self._inputs: dict[str, NDArray[np.float32]] = {}
        input_addresses: dict[Hashable, int] = {}
        places, self._word_count = staging.lay_out(shape)
        for key, place in places.items():
            address = staging.address + 4 * place.start
            if isinstance(key, str):
                setattr(self.arrays, key, address)
                self._views[key] = staging.words[place]
            else:
                input_addresses[key] = address
                self._inputs[key.name] = staging.words[place].view(np.float32).reshape(-1, key.width)
        self.addresses = {**scratch, **input_addresses} if input_addresses else scratch

    def fill(self, step: Step) -> None:
        """Copy a step into pinned memory. Padding rows get token 0 and slot -1, so they write nothing to KV."""
        views = self._views
        width = self.staging.table_width
        self.staging.words[:3] = len(step.past_lengths), len(step.tokens), len(step.rows)
        if self.staging.is_recurrent:
            for name, given in zip(Recurrence._fields, step.recurrence or (), strict=True):
                views[name][: len(given)] = given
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
        for name, pinned in self._inputs.items():
            pinned[: len(step.inputs[name])] = step.inputs[name]

    def upload(self) -> None:
        self.staging.gpu.copy(self.staging.address, self.staging.words.ctypes.data, 4 * self._word_count)

    def download(self) -> None:
        """Queue the copies of the outputs that fit their pinned memory."""
        for name in self.shape.outputs:
            output, pinned = self.staging.outputs[name], self.staging.pinned_outputs[name]
            if 0 < (rows := rows_of(output.like, self.shape)) <= len(pinned):
                self.staging.gpu.copy(pinned.ctypes.data, self.addresses[output.value], pinned[:rows].nbytes)

    def results(self, step: Step) -> Outputs:
        """After the step, return its real rows of each output, and fetch those that `download` left on the GPU.

        The arrays own their memory. A view of pinned memory would crash the process if it outlived that memory.
        """
        results: Outputs = {}
        for name in self.shape.outputs:
            output, pinned = self.staging.outputs[name], self.staging.pinned_outputs[name]
            rows = len(step.rows if output.like.selected else step.tokens)
            if rows_of(output.like, self.shape) <= len(pinned):
                results[name] = pinned[:rows].copy()
            else:
                results[name] = np.empty((rows, *output.row), output.kind)
                self.staging.gpu.copy(results[name].ctypes.data, self.addresses[output.value], results[name].nbytes)
                self.staging.gpu.synchronize()
        return results
