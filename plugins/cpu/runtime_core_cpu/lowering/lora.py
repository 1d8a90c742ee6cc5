"""LoRA adapters, which are part of the product that they adapt, so that everything is fused as it is without them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import round_up
from runtime_core.graph import WEIGHT_TYPES, Graph, Node, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering.builder import Builder, Temporary
from runtime_core_cpu.lowering.rows import norm_fields

_RANKS_AT_ONCE = 4  # as in native/kernels/lora.h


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
    """Pack both matrices. Beside a product that rounds its input they are BF16, whose error is the smaller one."""
    lanes = build.settings.isa.lanes
    narrow = build.settings.rounds_input(linear.weight)
    ranks = round_up(lora.down.rows, _RANKS_AT_ONCE)
    down = _padded(lora.down.to_float(), ranks, round_up(lora.down.columns, 2 * lanes)).reshape(-1, 2, lanes)
    up = _padded(lora.up.to_float(), round_up(lora.up.rows, lanes), ranks).reshape(-1, lanes, ranks)
    pairs = {"down": down, "up": up.transpose(0, 2, 1).reshape(-1, 2, lanes)}
    matrix = build.settings.describe(replace(lora.down, type=WEIGHT_TYPES["BF16" if narrow else "F32"]))
    addresses = {name: build.storage.copy(_in_bf16(each) if narrow else each) for name, each in pairs.items()}
    return {"matrix": matrix, "width": ranks, "out": Temporary(lora, build.row_bytes(ranks)), **addresses}


def _padded(values: NDArray[np.float32], rows: int, columns: int) -> NDArray[np.float32]:
    return np.pad(values, [(0, rows - values.shape[0]), (0, columns - values.shape[1])])


def _in_bf16(pairs: NDArray[np.float32]) -> NDArray[np.uint32]:
    rounded = (pairs.view(np.uint32) + 0x8000) >> 16
    return np.asarray(rounded[:, 0] | rounded[:, 1] << 16, np.uint32)
