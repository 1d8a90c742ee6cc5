"""Gives each stage of a graph the best of its candidates that can run it and has room."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby

from runtime_core.backend import Limits
from runtime_core.errors import DeviceError, OutOfMemory, format_bytes
from runtime_core.graph import Graph, Node, ops
from runtime_core.scheduler.budget import Budget, kv_bytes_per_token, memories_used_by, memory_of, scratch_bytes
from runtime_core.scheduler.choice import Candidates, Placement
from runtime_core.scheduler.opened import OpenedDevice

log = logging.getLogger(__name__)

USUAL_CONTEXT = 4096  # what a device keeps room for when the user names no context size
_SPARE_TOKENS = 2 * 64  # KV comes in whole blocks and one is kept back. Their size is not known before loading

Stage = Sequence[Node]


class Plan:
    """From estimates alone: devices are opened, but nothing is loaded.

    A device keeps room for `context` tokens of KV, unless it is the last resort; there the context gives way.
    """

    def __init__(
        self,
        graph: Graph,
        candidates: Candidates,
        open_device: Callable[[Placement], OpenedDevice],
        *,
        limits: Limits,
        context: int,
    ) -> None:
        self.budget = Budget()
        self._open, self._scratch = open_device, scratch_bytes(graph, limits)
        self._context = context + _SPARE_TOKENS
        self._stages = graph.stages
        self._weights: Counter[str] = Counter()  # by memory
        self._full: set[str] = set()
        self._broken: set[str] = set()
        self._devices: list[OpenedDevice] = []
        self._moves: dict[str, str] = {}  # why each was first passed over
        by_layer = [placements for layers, placements in candidates for _ in range(layers)]
        by_stage = [by_layer[0], *by_layer, by_layer[-1]]  # the embedding and the head go with their neighbours
        for stage, placements in zip(self._stages, by_stage, strict=False):
            self._devices.append(self._place(stage, placements))

        self.parts: list[tuple[OpenedDevice, range]] = []
        for device, group in groupby(range(len(self._stages)), self._devices.__getitem__):
            indexes = list(group)
            self.parts.append((device, range(indexes[0], indexes[-1] + 1)))
        if self._moves:
            log.warning("%s, so the model runs on %s", "; ".join(self._moves.values()), self)

    def __str__(self) -> str:
        """As the user would name it: one device, or each with its number of layers."""
        if len(self.parts) == 1:
            return self.parts[0][0].name
        layers = range(1, len(self._stages) - 1)
        return ",".join(f"{device.name}={sum(index in layers for index in stages)}" for device, stages in self.parts)

    def _place(self, stage: Stage, placements: Sequence[Placement]) -> OpenedDevice:
        refusal = None
        only = next((node.backend for node in stage if isinstance(node, ops.Opaque)), None)
        for placement in placements:
            memory, free = memory_of(placement), placement.device.free_bytes
            last_resort = memory == memory_of(placements[-1])
            if str(placement) in self._broken or (memory in self._full and not last_resort):
                continue
            try:
                device = self._open(placement)
            except DeviceError as error:
                if placement is placements[-1]:
                    raise
                self._broken.add(str(placement))
                self._moves[str(placement)] = error.cause
                continue
            if refusal := device.refusal(stage):
                if only in (None, placement.plugin.name):
                    self._moves.setdefault(device.name, refusal)
                continue
            weights, per_token = device.memory_needed(stage), kv_bytes_per_token(stage, self._context)
            fixed = weights + (0 if device in self._devices else self._scratch + device.cache_bytes)
            if last_resort and self._weights[memory] + weights > free:
                raise self._too_large(device, self._weights[memory], free)
            if last_resort or fixed + self._context * per_token <= self.budget.spare(placement, self._context):
                self._weights.update(dict.fromkeys(memories_used_by(placement), weights))
                self.budget.charge(placement, fixed, per_token=per_token)
                return device
            self._full.add(memory)
            self._moves.setdefault(device.name, f"{device.name} has only {format_bytes(free)} free")
        raise DeviceError(refusal, remedy=f"choose another device, such as {only or 'numpy'}")

    def _too_large(self, device: OpenedDevice, placed: int, free: int) -> OutOfMemory:
        needed = placed + sum(map(device.memory_needed, self._stages[len(self._devices) :]))
        return OutOfMemory(
            f"the weights need up to {format_bytes(needed)} on {device.name}, which has {format_bytes(free)} free",
            remedy="use a smaller file, free memory, or split the layers across devices",
        )
