"""Launches the operations that are not fused, each of which is one kernel."""

import numpy as np

from runtime_core.graph import Node, ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import NULL, Launcher, Pass, ceil_div, threads_for
from runtime_core_cuda.storage import Storage

_ELEMENTWISE = (
    *(ops.SiLU, ops.GELU, ops.Add, ops.Multiply, ops.Scale, ops.Softcap, ops.Sigmoid),
    *(ops.ErfGELU, ops.ReLU, ops.Clamp, ops.AddColumns, ops.ScaleColumns),
)
_FUNCTIONS = (*_ELEMENTWISE, ops.ClampedExperts)  # in the order of the kernel's enum; the last means its activation
_COPIES = (ops.Concat, ops.GatherColumns, ops.PreviousRow, ops.SelectRows)
OPERATIONS = (
    *_ELEMENTWISE,
    *_COPIES,
    ops.Embed,
    ops.RMSNorm,
    ops.LayerNorm,
    ops.RoPE,
    ops.Rotary,
    ops.KVWrite,
    ops.Argmax,
)


class OperationLauncher(Launcher):
    def __init__(self, node: Node, storage: Storage) -> None:
        self.node = node
        self._vectors = list(map(np.uint64, _upload_vectors(node, storage)))
        if isinstance(node, ops.Embed):
            self._table = storage.matrix(node.table)

    def launch(self, current: Pass, rows: int) -> None:
        node = self.node
        launch = current.gpu.launch
        step = current.arrays
        width = self.node.width
        inputs = [current.at(source) for source in node.inputs] + self._vectors
        threads = threads_for(width)
        if isinstance(node, ops.KVWrite):
            return launch("write_kv", (rows,), threads, *inputs, step, current.cache(node))
        out = current.at(node)
        match node:
            case ops.Embed():
                embed(current, self._table, rows, node)
            case ops.RMSNorm():
                size = node.gain.columns
                arguments = (*inputs, float(node.epsilon), NULL, out, size)
                launch("rms_norm", (rows * width // size,), threads_for(size), *arguments)
            case ops.LayerNorm():
                launch("layer_norm", (rows,), threads, *inputs, float(node.epsilon), out, width)
            case ops.Rotary():
                launch("rotary", (rows,), threads, *inputs, node.head_size // 2, out, width)
            case ops.GatherColumns():
                x, columns = inputs
                launch(
                    "gather_columns", (rows, ceil_div(width, threads)), threads, x, node.x.width, columns, out, width
                )
            case ops.RoPE():
                launch("rope", (rows,), threads, *inputs, node.head_size // 2, step, out, width)
            case ops.Concat():
                sides = (inputs[0], node.left.width, inputs[1], node.right.width)
                launch("join_rows", (rows,), threads, *sides, NULL, out, width)
            case ops.PreviousRow():
                launch("previous_row", (rows,), threads, *inputs, out, width)
            case ops.SelectRows():
                launch("join_rows", (rows,), threads, *inputs, width, NULL, 0, np.uint64(step.rows), out, width)
            case ops.Argmax():
                launch("argmax", (rows,), threads_for(ceil_div(node.x.width, 8), 1024), *inputs, node.x.width, out)
            case _:
                elementwise(current, type(node), (rows, width), inputs, out, _constants(node))


def embed(current: Pass, table: structs.Matrix, rows: int, result: Node, added: np.uint64 = NULL) -> None:
    lanes = 4 * table.chunks
    arguments = (table, current.arrays, added, current.at(result), result.width)
    current.gpu.launch("embed", (rows, ceil_div(lanes, 128)), threads_for(lanes, 128), *arguments)


def elementwise(
    current: Pass,
    kind: type[Node],
    shape: tuple[int, int],
    inputs: list[np.uint64],
    out: np.uint64,
    constants: tuple[float, float] = (0, 0),
) -> None:
    rows, width = shape
    threads = threads_for(width)
    arguments = (_FUNCTIONS.index(kind), inputs[0], inputs[-1], *map(float, constants), out, width)
    current.gpu.launch("elementwise", (rows, ceil_div(width, threads)), threads, *arguments)


def _upload_vectors(node: Node, storage: Storage) -> list[int]:
    """Upload what a node's kernel reads after its inputs, and return the addresses."""
    match node:
        case ops.RMSNorm():
            return [storage.vector(node.gain)]
        case ops.LayerNorm():
            return [storage.vector(node.gain), storage.vector(node.bias)]
        case ops.RoPE(frequencies=values) | ops.AddColumns(terms=values) | ops.ScaleColumns(factors=values):
            return [storage.constant(values.astype(np.float32))]
        case ops.GatherColumns():
            return [storage.constant(node.columns.astype(np.int32))]
    return []


def _constants(node: Node) -> tuple[float, float]:
    match node:
        case ops.Scale(factor=constant) | ops.Softcap(cap=constant):
            return constant, 0
        case ops.Clamp():
            return node.low, node.high
    return 0, 0
