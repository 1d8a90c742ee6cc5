"""Launches the routers and the experts. kernels/experts.cu explains choices, and kernels/rows.cuh groups."""

from collections.abc import Hashable

from runtime_core.graph import Weight, ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers import products
from runtime_core_cuda.launchers.base import Launcher, Pass, ceil_div, threads_for
from runtime_core_cuda.launchers.operations import elementwise
from runtime_core_cuda.storage import Storage

MOST_EXPERTS = 1024
_GROUP_BYTES = 12
_WIDE_FROM = 4  # rows for each expert, on average


class RouterLauncher(Launcher):
    node: ops.SoftmaxRouter | ops.SigmoidRouter

    def __init__(self, node: ops.SoftmaxRouter | ops.SigmoidRouter, storage: Storage) -> None:
        self.node = node
        self._struct = structs.Router(experts=node.width, active=node.active, renormalise=node.renormalise)
        if isinstance(node, ops.SigmoidRouter):
            self._struct.bias = storage.vector(node.bias)
            self._struct.groups = node.groups
            self._struct.active_groups = node.active_groups

    def launch(self, current: Pass, rows: int) -> None:
        self._struct.logits = current.scratch[self.node.logits]
        self._struct.out = current.scratch[self.node]
        current.gpu.launch("route", (rows,), 32, self._struct)


class ExpertsLauncher(Launcher):
    """Its grids have room for any routing, and the thread blocks that a step does not need return at once."""

    node: ops.BaseExperts

    def __init__(self, node: ops.BaseExperts, storage: Storage, most_tokens: int) -> None:
        self.node = node
        inward, down = _products(node, storage)
        self._inward = list(inward)
        self._kernels = {name: products.Products([each], node.width, storage) for name, each in inward.items()}
        self._kernels["results"] = products.Products([down], node.hidden_width, storage)
        choices = most_tokens * node.active
        sizes = dict.fromkeys(self._inward, 4 * choices * node.hidden_width)
        sizes |= {"results": 4 * choices * node.width, "experts": 4 * choices, "sorted": 4 * choices}
        sizes |= {"groups": _GROUP_BYTES * choices, "group_count": 4}
        temporaries: dict[Hashable, int] = {(self, name): size for name, size in sizes.items()}
        for name, kernels in self._kernels.items():
            temporaries |= kernels.temporaries(choices if name == "results" else most_tokens)
        self.temporaries = temporaries

    def launch(self, current: Pass, rows: int) -> None:
        node = self.node
        count, made = node.routing.width, rows * node.active
        is_wide = rows > products.MOST_NARROW_ROWS and made > _WIDE_FROM * count
        size = products.WIDE_GROUP if is_wide else products.NARROW_GROUP
        groups = min(made, count + made // size, count * ceil_div(rows, size))
        arrays = (current.scratch[self, name] for name in ("experts", "sorted", "groups", "group_count"))
        choices = structs.Choices(current.scratch[node.routing], current.real_rows(node), *arrays, count, node.active)

        def multiply(target: str, source: int, sharing: int) -> None:
            kernels = self._kernels[target]
            kernels.struct.rows = structs.Rows(choices.group_count, choices.groups, choices.sorted, sharing)
            kernels.struct.source = source
            kernels.struct.products[0].out = current.scratch[self, target]
            if is_wide:
                kernels.launch_wide(current, groups, made // sharing)
            else:
                kernels.launch_narrow(current, groups)

        current.gpu.launch("sort_choices", (1,), threads_for(max(32 * rows, count), 1024), choices, size)
        for target in self._inward:
            multiply(target, current.scratch[node.x], node.active)
        if "gate" in self._inward:
            self._apply_gate(current, made)
        multiply("results", current.scratch[self, "hidden"], 1)
        threads = threads_for(node.width)
        arguments = (choices, current.at((self, "results")), current.at(node), node.width)
        current.gpu.launch("mix_experts", (rows, ceil_div(node.width, threads)), threads, *arguments)

    def _apply_gate(self, current: Pass, rows: int) -> None:
        node, gate, hidden = self.node, current.at((self, "gate")), current.at((self, "hidden"))
        shape = (rows, node.hidden_width)
        if isinstance(node, ops.ClampedExperts):
            elementwise(current, ops.ClampedExperts, shape, [gate, hidden], hidden, (node.limit, node.steepness))
        elif isinstance(node, ops.Experts):
            elementwise(current, ops.SiLU if node.activation == "silu" else ops.GELU, shape, [gate], gate)
            elementwise(current, ops.Multiply, shape, [gate, hidden], hidden)


def _products(node: ops.BaseExperts, storage: Storage) -> tuple[dict[str, structs.Product], structs.Product]:
    """Upload the weights. Returns the products of `x`, by the temporary that each writes, and the last product."""
    biases: list[Weight | None] = [None] * len(node.projections)
    if isinstance(node, ops.ClampedExperts):
        biases = [node.gate_bias, node.up_bias, node.down_bias]
    *inward, down = (
        structs.Side(storage.matrix(*weights), storage.vector(bias))
        for weights, bias in zip(node.projections, biases, strict=True)
    )
    outward, width = products.plain(down, node.width), node.hidden_width
    if not isinstance(node, ops.Experts | ops.ClampedExperts):
        return {"hidden": products.plain(inward[0], width, products.SQUARED_RELU)}, outward
    gate, up = inward
    if not storage.can_pair(node.gate[0], node.up[0]):
        return {"gate": products.plain(gate, width), "hidden": products.plain(up, width)}, outward
    if isinstance(node, ops.Experts):
        gated = products.gated(gate, up, width, products.SILU_GATE if node.activation == "silu" else products.GELU_GATE)
    else:
        gated = products.gated(gate, up, width, products.CLAMPED_GATE)
        gated.limit = node.limit
        gated.steepness = node.steepness
    return {"hidden": gated}, outward
