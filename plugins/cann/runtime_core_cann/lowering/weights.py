"""Puts a graph's weights on the device, in the forms that aclnn multiplies."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Buffer, MemoryPool, note_loaded
from runtime_core.errors import format_bytes
from runtime_core.graph import Graph, Node, Weight, ops
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.ascendcl.tensor import BF16, F16, F32, INT4, INT8, DType, Tensor
from runtime_core_cann.memory import address_of

log = logging.getLogger("runtime_core.cann")

GROUP_SIZE = 32
_CODE_TYPES = {"Q8_0": INT8, "Q4_0": INT4}
_LARGEST_SIDE = 65_535  # the most rows or columns of a weight in a quantised product
_PIECE_ROWS = 65_280  # the largest multiple of 256 within that
_CHUNK = 2**21  # weights that are converted and uploaded at a time


class Piece(NamedTuple):
    """A range of rows of a quantised matrix, small enough for one quantised product."""

    codes: Tensor  # [rows, columns]
    scales: Tensor  # [rows, groups]


def half_type(graph: Graph, precision: str) -> DType:
    """Choose the 16-bit type of products and KV. `auto` takes BF16 if most of the weights' bytes are stored in it."""
    in_bf16 = sum(weight.nbytes for weight in graph.weights if weight.type.name == "BF16")
    mostly_bf16 = 2 * in_bf16 > sum(weight.nbytes for weight in graph.weights)
    return BF16 if precision == "bf16" or (precision == "auto" and mostly_bf16) else F16


def stays_quantised(weight: Weight) -> bool:
    return weight.type.name in _CODE_TYPES and GROUP_SIZE < weight.columns <= _LARGEST_SIDE


def stays_on_host(table: Weight) -> bool:
    """Whether an embedding table is read on the host. aclnn cannot unpack quantised rows, and a step needs few."""
    return bool(table.type.bits)


def memory_needed(node: Node) -> int:
    if isinstance(node, ops.Embed) and stays_on_host(node.table):
        return 0
    value_bytes = 4 if isinstance(node, ops.RMSNorm) else 2
    return sum(
        each.nbytes if stays_quantised(each) else value_bytes * each.rows * each.columns for each in node.weights
    )


class Weights:
    """A graph's weights on the device: float tensors in `dense`, and Q8_0 and Q4_0 matrices in `pieces`."""

    def __init__(self, graph: Graph, stream: Stream, pool: MemoryPool, half: DType) -> None:
        self.half = half
        self._stream = stream
        self._pool = pool
        self.dense: dict[tuple[Weight, DType], Tensor] = {}
        self.pieces: dict[Weight, list[Piece]] = {}
        self._buffers: list[Buffer] = []
        self._announce_conversions(graph)
        try:
            for node in graph.nodes:
                self._load(node)
        except BaseException:
            self.close()
            raise
        self.nbytes = sum(buffer.nbytes for buffer in self._buffers)

    def close(self) -> None:
        while self._buffers:
            self._pool.free(self._buffers.pop())

    def _announce_conversions(self, graph: Graph) -> None:
        """Warn of quantised matrices that become 16-bit floats, apart from codebook types, of which the core warns."""
        matrices = {node.weight for node in graph.find(ops.Linear) if not node.weight.type.is_codebook}
        if converted := [weight for weight in matrices if weight.type.bits and not stays_quantised(weight)]:
            log.warning(
                "CANN cannot multiply these %s weights as they are, so they are converted to %s and take %s "
                "in place of %s; Q8_0 and Q4_0 stay quantised",
                ", ".join(sorted({weight.type.name for weight in converted})),
                self.half.name,
                format_bytes(sum(2 * weight.rows * weight.columns for weight in converted)),
                format_bytes(sum(weight.nbytes for weight in converted)),
            )

    def _load(self, node: Node) -> None:
        for weight in node.weights:
            if isinstance(node, ops.Embed) and stays_on_host(weight):
                continue
            if isinstance(node, ops.Linear) and weight is node.weight and stays_quantised(weight):
                self._load_quantised(weight)
            else:
                self._load_dense(weight, F32 if isinstance(node, ops.RMSNorm) else self.half)
            weight.release_pages()
            note_loaded(weight)

    def _load_dense(self, weight: Weight, dtype: DType) -> None:
        def convert(rows: slice) -> NDArray[Any]:
            return weight.stored(rows) if weight.type.name == dtype.name else dtype.encode(weight.to_float(rows))

        if (weight, dtype) not in self.dense:
            self.dense[weight, dtype] = self._upload(dtype, range(weight.rows), weight.columns, convert)

    def _load_quantised(self, weight: Weight) -> None:
        dtype = _CODE_TYPES[weight.type.name]

        def codes(rows: slice) -> NDArray[Any]:
            """The rows' codes in two's complement. The first of two 4-bit codes is the low half of their byte."""
            signed = weight.unpack(rows).codes.reshape(-1) - np.uint8(weight.type.zero)
            return signed if dtype is INT8 else signed[::2] & 15 | signed[1::2] << 4

        def scales(rows: slice) -> NDArray[Any]:
            """The rows' scales. Both Q8_0 and Q4_0 begin each block with its scale, in float16."""
            blocks = weight.stored(rows).reshape(-1, weight.type.block_bytes)
            return self.half.encode(blocks[:, :2].view(np.float16))

        if weight not in self.pieces:
            self.pieces[weight] = []
            for first in range(0, weight.rows, _PIECE_ROWS):
                rows = range(weight.rows)[first : first + _PIECE_ROWS]
                groups = weight.columns // GROUP_SIZE
                piece = Piece(
                    codes=self._upload(dtype, rows, weight.columns, codes),
                    scales=self._upload(self.half, rows, groups, scales),
                )
                self.pieces[weight].append(piece)

    def _upload(self, dtype: DType, rows: range, columns: int, convert: Callable[[slice], NDArray[Any]]) -> Tensor:
        row_bytes = columns * dtype.bits // 8
        at_once = max(1, _CHUNK // columns)
        buffer = self._pool.allocate(len(rows) * row_bytes)
        self._buffers.append(buffer)
        for done in range(0, len(rows), at_once):
            chunk = rows[done : done + at_once]
            self._stream.upload(address_of(buffer) + done * row_bytes, convert(slice(chunk.start, chunk.stop)))
        return Tensor.dense(buffer, dtype, len(rows), columns)
