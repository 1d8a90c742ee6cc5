"""LoRA adapters, which are part of the product that they adapt, so that everything is fused as it is without them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import round_up
from runtime_core.graph import Graph, Node, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering.builder import Builder, Temporary
from runtime_core_cpu.lowering.rows import norm_fields

_QUAD = 4  # as in native/kernels/lora.h


def adapts_a_product(node: ops.LoRA) -> bool:
    """Its scales must be an input too, since they show before a step whether it uses an adapter."""
    return isinstance(node.base, ops.Linear) and node.base.x is node.x and isinstance(node.scales, ops.Input)


class Adapters:
    """`graph` has a plain `Linear` in place of each `LoRA`, and computes their scales before anything else."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._of_product: dict[Node, ops.LoRA] = {}
        self._runs: set[Temporary] = set()  # those that an operation has already found
        if not graph.find(ops.LoRA):
            return
        copies: dict[Node, Node] = {}
        for node in graph.nodes:
            copy = copies[node] = node.with_inputs(copies)
            if isinstance(copy, ops.LoRA):
                copies[node] = replace(copy.base, name=copy.name)
                self._of_product[copies[node]] = copy
        scales = {f"scales.{lora.scales.name}": lora.scales for lora in self._of_product.values()}
        self.graph = Graph(scales | {name: copies[node] for name, node in graph.outputs.items()})

    def shrink(
        self, build: Builder, linears: Sequence[ops.Linear], x: Node, norm: ops.RMSNorm | ops.LayerNorm | None
    ) -> dict[Node, int]:
        """Add one job for the adapters of these products of `norm(x)`. Returns each SHRINK's index in the stage."""
        adapted = {linear: self._of_product[linear] for linear in linears if linear in self._of_product}
        if not adapted:
            return {}
        source: Node | Temporary = x
        if norm:
            source = Temporary((norm, "for adapters"), build.row_bytes(x.width))
            kind = structs.NORM if isinstance(norm, ops.RMSNorm) else structs.LAYER_NORM
            build.add(kind, x, x=x, out=source, size=x.width, for_adapters=True, **norm_fields(build, norm))
        runs = [self._find_ranks(build, lora.scales) for lora in adapted.values()]
        first = len(build.stages[-1])
        for index, (linear, lora) in enumerate(adapted.items()):
            fields = {"x": source, "y": lora.scales, "runs": runs[index], "siblings": 0 if index else len(adapted) - 1}
            build.add(structs.SHRINK, x, for_adapters=True, **fields, **_matrices(build, linear, lora))
        return {linear: first + index for index, linear in enumerate(adapted)}

    def _find_ranks(self, build: Builder, scales: Node) -> Temporary:
        runs = Temporary((scales, "ranks"), build.row_bytes(2))
        if runs not in self._runs:
            self._runs.add(runs)
            build.add(structs.FIND_RANKS, scales, x=scales, out=runs, for_adapters=True)
        return runs


def _matrices(build: Builder, linear: ops.Linear, lora: ops.LoRA) -> dict[str, object]:
    """Pack both matrices, in a type whose error is well below that of the product which they adapt."""
    lanes = build.settings.isa.lanes
    size = 4 if not build.settings.rounds_input(linear.weight) else 1 if 0 < linear.weight.type.bits < 6 else 2
    ranks = round_up(lora.down.rows, _QUAD)
    down = _padded(lora.down.to_float(), ranks, round_up(lora.down.columns, _QUAD * lanes))
    up = _padded(lora.up.to_float().T, ranks, round_up(lora.up.rows, lanes))
    factors = np.ones(ranks, np.float32)
    for values in (down, up) if size == 1 else ():
        steps = np.abs(values).max(axis=1) / 127
        values /= np.maximum(steps, 1e-30)[:, None]
        factors *= steps
    return {
        "matrix": structs.Matrix(rows=lora.down.rows, columns=lora.down.columns),
        "down": build.storage.copy(_in_quads(down, size, lanes)),
        "up": build.storage.copy(_in_quads(up.reshape(ranks, -1, lanes).swapaxes(0, 1), size, lanes)),
        "weights": build.storage.constant(factors),
        "size": size,
        "width": ranks,
        "out": Temporary(lora, build.row_bytes(ranks)),
    }


def _padded(values: NDArray[np.float32], rows: int, columns: int) -> NDArray[np.float32]:
    return np.pad(values, [(0, rows - values.shape[0]), (0, columns - values.shape[1])])


def _in_quads(values: NDArray[np.float32], size: int, lanes: int) -> NDArray[Any]:
    """Round to `size` bytes, and put the same lane of neighbouring vectors into one word."""
    if size == 4:
        return values
    narrow = values.round().astype(np.int8) if size == 1 else (values.view(np.uint32) + 0x8000 >> 16).astype(np.uint16)
    return narrow.reshape(-1, 4 // size, lanes).swapaxes(1, 2)
