"""Divides a graph's stages into the units that placement gives to devices, in the order in which it does so."""

from collections.abc import Sequence
from typing import NamedTuple

from runtime_core.graph import Graph
from runtime_core.scheduler.choice import Candidates, Placement


class Unit(NamedTuple):
    """Stages that go to one device together, and the devices that they may go to."""

    stages: tuple[int, ...]
    placements: Sequence[Placement]
    own_part: bool = False  # whether it is a mixer apart from its experts, and so a part with scratch of its own


def divide(graph: Graph, candidates: Candidates, experts: Candidates, *, experts_last: bool) -> list[Unit]:
    """A layer is one unit, unless `experts` prefers another device for its experts or `experts_last` is set.

    Experts that are units of their own come after all the rest, from the last layer back. So those that find no room
    on an accelerator are the first layers', as with `cpu_moe`.
    """
    by_layer = _by_layer(candidates)
    experts_by_layer = _by_layer(experts)
    units: list[Unit] = []
    apart: list[Unit] = []
    for stage in range(len(graph.stages)):
        mixer = units.pop() if stage in graph.expert_stages else None
        layer = len(units) - 1  # the first unit is the embedding
        if mixer is None:  # the embedding and the head go with their neighbours
            units.append(Unit((stage,), by_layer[max(0, min(layer, len(by_layer) - 1))]))
            continue
        placements = experts_by_layer[layer] if layer < len(experts_by_layer) else mixer.placements
        if experts_last or str(placements[0]) != str(mixer.placements[0]):
            units.append(mixer._replace(own_part=True))
            apart.append(Unit((stage,), placements))
        else:
            units.append(mixer._replace(stages=(*mixer.stages, stage)))
    return units + apart[::-1]


def _by_layer(candidates: Candidates) -> list[list[Placement]]:
    return [placements for layers, placements in candidates for _ in range(layers)]
