"""Decides, before anything is loaded, which device runs each stage of a graph."""

import logging
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from runtime_core.backend import Limits
from runtime_core.errors import DeviceError, OutOfMemory, cause_of, format_bytes
from runtime_core.graph import Graph, Node, ops
from runtime_core.graph.graph import windows_of
from runtime_core.scheduler.budget import MemoryBudget, memories_used_by, memory_of, scratch_bytes, share_of
from runtime_core.scheduler.choice import Candidates, Placement
from runtime_core.scheduler.kv_groups import FULL, WINDOWED, blocks_for_one_sequence, make_groups
from runtime_core.scheduler.opened import OpenedDevice

log = logging.getLogger(__name__)

USUAL_CONTEXT = 4096  # what a device keeps room for when the user names no context size

Stage = Sequence[Node]


def plan_placement(
    graph: Graph,
    candidates: Candidates,
    open_device: Callable[[Placement], OpenedDevice],
    *,
    limits: Limits,
    context: int,
) -> "PlacementPlan":
    """Place the graph, and warn if any stage had to leave its preferred device.

    The engine's KV block is a multiple of every chosen device's, and its size decides what fits. So the plan is made
    again until it has assumed such a size.
    """
    broken: dict[str, str] = {}
    make = partial(PlacementPlan, graph, candidates, open_device, limits=limits, context=context, broken=broken)
    plan = make(block_size=None)
    while plan.block_size % (needed := math.lcm(*(device.kv_layout.block_size for device, _ in plan.parts))):
        plan = make(block_size=math.lcm(plan.block_size, needed))
    if plan.reasons:
        log.warning("%s, so the model runs on %s", "; ".join(plan.reasons.values()), plan)
    return plan


class PlacementPlan:
    """Gives each stage the first of its candidate devices that can run it, natively or decomposed, and has room.

    A device has room if it can also hold KV for `context` tokens. The last candidate only has to hold the weights,
    and there the context shrinks to what is left. `parts` is the result: each run of stages, with its device.

    KV is counted in blocks of `block_size` tokens, by default the first device's. `broken` has the devices that failed
    to open, with the causes, so that no later plan waits for them again.
    """

    def __init__(
        self,
        graph: Graph,
        candidates: Candidates,
        open_device: Callable[[Placement], OpenedDevice],
        *,
        limits: Limits,
        context: int,
        block_size: int | None,
        broken: dict[str, str],
    ) -> None:
        self.reasons: dict[str, str] = dict(broken)  # why each device was first passed over
        self._open = open_device
        self._context = context
        self._scratch = scratch_bytes(graph, limits)
        self._stages = graph.stages
        self.block_size = block_size or 0
        window = max(graph.windows.values(), default=0)
        self._make_groups = partial(make_groups, window=window, step_tokens=limits.tokens)
        self._budget = MemoryBudget()  # everything but KV
        self._token_bytes: dict[OpenedDevice, Counter[str]] = {}  # a token's KV on each device, by group
        self._weight_bytes: Counter[str] = Counter()  # by memory
        self._full_memories: set[str] = set()
        self._broken = broken
        self._devices: list[OpenedDevice] = []  # one for each stage

        by_layer = [placements for layers, placements in candidates for _ in range(layers)]
        by_stage = [by_layer[0], *by_layer, by_layer[-1]]  # the embedding and the head go with their neighbours
        for stage, placements in zip(self._stages, by_stage, strict=False):
            self._devices.append(self._place(stage, placements))

        self.parts: list[tuple[OpenedDevice, range]] = []
        for device, run in groupby(range(len(self._stages)), self._devices.__getitem__):
            indexes = list(run)
            self.parts.append((device, range(indexes[0], indexes[-1] + 1)))

    def __str__(self) -> str:
        """The plan as the user would write it for `device`: one device, or each with its number of layers."""
        if len(self.parts) == 1:
            return self.parts[0][0].name
        layers = range(1, len(self._stages) - 1)
        return ",".join(f"{device.name}={sum(index in layers for index in stages)}" for device, stages in self.parts)

    def longest_context(self, at_most: int) -> int:
        """The longest context whose KV fits beside the rest, up to `at_most` tokens."""
        contexts = range(1, at_most + 1)
        return bisect_left(contexts, True, key=lambda context: not self._budget.affords(self._placed_kv(context)))

    def _place(self, stage: Stage, placements: Sequence[Placement]) -> OpenedDevice:
        refusal = None
        only_backend = next((node.backend for node in stage if isinstance(node, ops.Opaque)), None)
        for placement in placements:
            last_resort = memory_of(placement) == memory_of(placements[-1])
            if str(placement) in self._broken or (memory_of(placement) in self._full_memories and not last_resort):
                continue
            try:
                device = self._open(placement)
            except DeviceError as error:
                if placement is placements[-1]:
                    raise
                self._broken[str(placement)] = self.reasons[str(placement)] = cause_of(error)
                continue
            if refusal := device.refusal(stage):
                if only_backend in (None, placement.plugin.name):
                    self.reasons.setdefault(device.name, refusal)
            elif self._take_room(device, device.nodes_to_run(stage), last_resort=last_resort):
                return device
        raise DeviceError(refusal, remedy=f"choose another device, such as {only_backend or 'numpy'}")

    def _take_room(self, device: OpenedDevice, nodes: Stage, *, last_resort: bool) -> bool:
        """Charge the nodes to the device, or return False if it is full."""
        placement = device.placement
        memory = memory_of(placement)
        weights = device.memory_needed(nodes)
        fixed = weights if device in self._devices else weights + self._scratch + device.cache_bytes
        token_bytes = _token_bytes(device, nodes)
        self.block_size = self.block_size or device.kv_layout.block_size
        if last_resort:
            if self._weight_bytes[memory] + weights > placement.device.free_bytes:
                raise self._too_large(device)
        else:
            kv = share_of(placement, self._placed_kv(self._context)) + self._kv_bytes(token_bytes, self._context)
            if fixed + kv > self._budget.spare(placement):
                self._full_memories.add(memory)
                free = format_bytes(placement.device.free_bytes)
                self.reasons.setdefault(device.name, f"{device.name} has only {free} free")
                return False
        self._budget.charge(placement, fixed)
        self._weight_bytes.update(dict.fromkeys(memories_used_by(placement), weights))
        self._token_bytes.setdefault(device, Counter()).update(token_bytes)
        return True

    def _placed_kv(self, context: int) -> list[tuple[Placement, int]]:
        """The bytes that one sequence's KV takes on each device, for the stages placed so far."""
        return [(device.placement, self._kv_bytes(each, context)) for device, each in self._token_bytes.items()]

    def _kv_bytes(self, token_bytes: Counter[str], context: int) -> int:
        blocks = blocks_for_one_sequence(self._make_groups(block_size=self.block_size), context)
        return sum(count * self.block_size * token_bytes[name] for name, count in blocks.items())

    def _too_large(self, device: OpenedDevice) -> OutOfMemory:
        unplaced = [node for stage in self._stages[len(self._devices) :] for node in stage]
        needed = self._weight_bytes[memory_of(device.placement)] + device.memory_needed(device.nodes_to_run(unplaced))
        free = device.placement.device.free_bytes
        return OutOfMemory(
            f"the weights need up to {format_bytes(needed)} on {device.name}, which has {format_bytes(free)} free",
            remedy="use a smaller file, free memory, or split the layers across devices",
        )


def _token_bytes(device: OpenedDevice, nodes: Stage) -> Counter[str]:
    """The bytes of one token's KV for these nodes on this device, by group."""
    windowed = windows_of(nodes) if device.kv_layout.frees_old_blocks else {}
    by_group: Counter[str] = Counter()
    for node in nodes:
        by_group[WINDOWED if node in windowed else FULL] += device.kv_layout.token_bytes(node)
    return by_group
