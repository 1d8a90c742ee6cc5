"""Decides, before anything is loaded, which device runs each stage of a graph."""

import logging
import math
from collections.abc import Callable
from functools import partial

from runtime_core.backend import Limits
from runtime_core.errors import OutOfMemory
from runtime_core.graph import Graph
from runtime_core.scheduler.choice import Candidates, Placement
from runtime_core.scheduler.opened import OpenedDevice
from runtime_core.scheduler.placement_plan import PlacementPlan
from runtime_core.scheduler.units import divide

log = logging.getLogger(__name__)

USUAL_CONTEXT = 4096  # what a device keeps room for when the user names no context size


def plan_placement(
    graph: Graph,
    candidates: Candidates,
    open_device: Callable[[Placement], OpenedDevice],
    *,
    limits: Limits,
    context: int,
    experts: Candidates,
) -> PlacementPlan:
    """Place the graph, and warn if any stage had to leave its preferred device.

    `experts` are the candidates for the experts of the first layers, if the user set them apart.

    Whole layers are tried first. If that leaves some to a CPU, a model with experts is planned again with the experts
    placed last. A token reads few of them, so they free the most memory for the least speed.
    """
    broken: dict[str, str] = {}
    make = partial(PlacementPlan, graph, open_device, limits=limits, context=context, broken=broken)

    def plan_with(*, experts_last: bool) -> PlacementPlan:
        return _in_common_blocks(partial(make, divide(graph, candidates, experts, experts_last=experts_last)))

    try:
        plan = plan_with(experts_last=False)
    except OutOfMemory:
        if not graph.expert_stages:
            raise
        plan = plan_with(experts_last=True)
    else:
        if graph.expert_stages and plan.falls_back_to_a_cpu:
            plan = other if (other := plan_with(experts_last=True)).offloads_experts else plan
    if plan.falls_back_to_a_cpu and plan.offloads_experts:
        plan.reasons["experts"] = "experts are the first to move, since a token reads only a few of them"
    if plan.reasons:
        log.warning("%s, so the model runs on %s", "; ".join(plan.reasons.values()), plan)
    return plan


def _in_common_blocks(make: Callable[..., PlacementPlan]) -> PlacementPlan:
    """Plan until the assumed KV block is a multiple of every chosen device's, since its size decides what fits."""
    plan = make(block_size=None)
    while plan.block_size % (needed := math.lcm(*(device.kv_layout.block_size for device, _ in plan.parts))):
        plan = make(block_size=math.lcm(plan.block_size, needed))
    return plan
