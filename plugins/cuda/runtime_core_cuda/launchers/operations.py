"""Launches the operations that are not fused, each of which is one kernel."""

import numpy as np

from runtime_core.graph import Node, ops
from runtime_core_cuda.launchers.base import NULL, Launcher, Pass, ceil_div, threads_for
from runtime_core_cuda.storage import Storage

# These are in the order of the kernel's enum.
_FUNCTIONS = (ops.SiLU, ops.GELU, ops.Add, ops.Multiply, ops.Scale, ops.Softcap, ops.Sigmoid)
_COPIES = (ops.Concat, ops.PreviousRow, ops.SelectRows)
OPERATIONS = (*_FUNCTIONS, *_COPIES, ops.Embed, ops.RMSNorm, ops.RoPE, ops.KVWrite, ops.Argmax)


class OperationLauncher(Launcher):
    def __init__(self, node: Node, storage: Storage) -> None:
        self.node = node
        match node:
            case ops.Embed():
                self._table = storage.matrix(node.table)
            case ops.RMSNorm():
                self._vector = np.uint64(storage.vector(node.gain))
            case ops.RoPE():
                self._vector = np.uint64(storage.constant(node.frequencies.astype(np.float32)))

    def launch(self, current: Pass, rows: int) -> None:
        node = self.node
        launch = current.gpu.launch
        step = current.arrays
        width = self.node.width
        inputs = [current.at(source) for source in node.inputs]
        threads = threads_for(width)
        if isinstance(node, ops.KVWrite):
            return launch("write_kv", (rows,), threads, *inputs, step, current.cache(node))
        out = current.at(node)
        match node:
            case ops.Embed():
                lanes = 4 * self._table.chunks
                launch("embed", (rows, ceil_div(lanes, 128)), threads_for(lanes, 128), self._table, step, out, width)
            case ops.RMSNorm():
                size = node.gain.columns
                arguments = (*inputs, self._vector, float(node.epsilon), NULL, out, size)
                launch("rms_norm", (rows * width // size,), threads_for(size), *arguments)
            case ops.RoPE():
                launch("rope", (rows,), threads, *inputs, self._vector, node.head_size // 2, step, out, width)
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
                constant = node.factor if isinstance(node, ops.Scale) else getattr(node, "cap", 0)
                elementwise(current, type(node), (rows, width), inputs, out, constant)


def elementwise(
    current: Pass,
    kind: type[Node],
    shape: tuple[int, int],
    inputs: list[np.uint64],
    out: np.uint64,
    constant: float = 0,
) -> None:
    rows, width = shape
    threads = threads_for(width)
    arguments = (_FUNCTIONS.index(kind), inputs[0], inputs[-1], float(constant), out, width)
    current.gpu.launch("elementwise", (rows, ceil_div(width, threads)), threads, *arguments)
