"""Turns a graph into the native operations that run it, and gives every value a place in one scratch buffer."""

from collections.abc import Iterable
from typing import Any

from runtime_core import backend
from runtime_core.backend import Limits, Projection
from runtime_core.graph import Graph, Node, Weight, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering import LOWERINGS
from runtime_core_cpu.lowering.builder import Builder, Place, Temporary
from runtime_core_cpu.lowering.handover import hand_over
from runtime_core_cpu.lowering.lora import Adapters
from runtime_core_cpu.lowering.products import Projections
from runtime_core_cpu.settings import Settings
from runtime_core_cpu.storage import Storage

OPERATIONS = (ops.Linear, ops.LoRA, *LOWERINGS)


class Plan:
    """The native operations of a graph, for steps within `limits`. Creating it packs the weights.

    `graph` is the given one without its `LoRA` nodes. It is fused into stages, each of which is a node or a
    `Projection`. `offsets` gives each value's place in a scratch buffer of `nbytes`, and the kernels index the KV
    `caches` and then the buffers in `slot_bytes`.
    """

    def __init__(self, graph: Graph, limits: Limits, settings: Settings, storage: Storage) -> None:
        adapters = Adapters(graph)
        self.graph = graph = adapters.graph
        stages = backend.fuse(graph, pairs=lambda gate, up: gate.weight.type == up.weight.type)
        jobs = [job for stage in stages for job in _packed_matrices(stage, settings)]
        dense = {weight for node in graph.nodes if not isinstance(node, ops.BaseExperts) for weight in node.weights}
        storage.pack(jobs, may_wait=dense)  # one native matrix stands for all experts, so none can switch alone
        build = Builder(graph, limits, settings, storage)
        projections = Projections(graph, [stage for stage in stages if isinstance(stage, Projection)], adapters)
        for stage in stages:
            build.begin_stage()
            if isinstance(stage, Projection):
                projections.add(build, stage)
            elif stage not in projections.absorbed:
                LOWERINGS[type(stage)](build, stage)
        hand_over(build)
        self._stages = build.stages
        self.caches = build.caches
        self.slot_bytes = build.slot_bytes
        uses = [[value for op in stage for value in op.values() if isinstance(value, Place)] for stage in self._stages]
        lifetimes: list[Iterable[Place]] = [graph.find(ops.Input), *uses, graph.outputs.values()]
        self.offsets, self.nbytes = backend.plan_scratch(
            lifetimes,
            lambda value: value.nbytes if isinstance(value, Temporary) else build.row_bytes(value.width),
            alignment=64,
        )

    def operations(self, scratch: int) -> Any:
        """Build the array of `structs.Op` for a scratch buffer at the address `scratch`."""
        placed = [
            {name: scratch + self.offsets[value] if isinstance(value, Place) else value for name, value in op.items()}
            for stage in self._stages
            for op in stage
        ]
        return (structs.Op * len(placed))(*(structs.Op(**fields) for fields in placed))


def _packed_matrices(stage: Node | Projection, settings: Settings) -> list[list[Weight]]:
    """The stage's matrices, in lists whose rows threads share out together. A gate follows its product's rows."""
    match stage:
        case Projection():
            gates = [[product.gate.weight] for product in stage.products if product.gate]
            return [*gates, [product.linear.weight for product in stage.products]]
        case ops.BaseExperts() if not settings.maps(stage):
            return [[weight for weights in stage.projections for weight in weights]]
        case ops.LatentAttention():
            return [[stage.key_up], [stage.value_up]]
        case ops.Embed():
            return [[stage.table]]
    return []
