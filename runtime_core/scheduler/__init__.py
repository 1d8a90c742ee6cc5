"""Places a graph on devices, and takes each step through key, cache, reuse check and run."""

from runtime_core.scheduler.budget import step_tokens
from runtime_core.scheduler.choice import Placement, candidates_by_layer, candidates_for_experts, choose_device
from runtime_core.scheduler.kv_groups import FULL, WINDOWED, ByGroup
from runtime_core.scheduler.placement import USUAL_CONTEXT
from runtime_core.scheduler.scheduler import Scheduler

__all__ = [
    "USUAL_CONTEXT",
    "Counts",
    "Placement",
    "Scheduler",
    "candidates_by_layer",
    "candidates_for_experts",
    "choose_device",
    "step_tokens",
]


def Counts(full: int, windowed: int) -> ByGroup:
    """Numbers of blocks by group, as the first release wrote them."""
    return {FULL: full, WINDOWED: windowed}
