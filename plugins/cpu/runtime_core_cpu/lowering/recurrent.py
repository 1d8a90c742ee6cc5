"""The nodes that keep a state in slots."""

from collections.abc import Callable
from typing import Any

import numpy as np

from runtime_core.graph import Node, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering.builder import Builder, Temporary

LARGEST_KEY = 256  # the rows of a head's state; this and the next are as in native/kernels/state_rules.h
_TILE_COLUMNS = 32


def _convolve(build: Builder, node: ops.CausalConv) -> None:
    slots = _describe_slots(build, node, node.state_floats(build.limits.tentative), taps=node.taps.rows)
    build.add(structs.CONVOLVE, node, x=node.x, out=node, recurrent=slots, weights=build.floats(node.taps))


def _delta(build: Builder, node: ops.GatedDelta) -> None:
    slots = _describe_states(build, node, node.key_heads, node.key_size, node.value_heads, tiled=node.tiled)
    prepared = Temporary(node, build.row_bytes(node.qkv.width + 2 * node.value_heads))
    weights = build.storage.constant(np.vstack([node.rate.to_float(), node.bias.to_float()]))
    inputs = {"x": node.qkv, "y": node.a, "z": node.b, "weights": weights}
    build.add(structs.PREPARE_DELTA, node.qkv, out=prepared, recurrent=slots, **inputs)
    build.add(structs.DELTA, node, x=prepared, out=node, recurrent=slots)


def _mamba(build: Builder, node: ops.Mamba2) -> None:
    slots = _describe_states(build, node, node.groups, node.state_size, node.heads)
    prepared = Temporary(node, build.row_bytes(node.xbc.width + 2 * node.heads))
    weights = build.storage.constant(np.hstack([each.to_float().ravel() for each in (node.rate, node.bias, node.skip)]))
    build.add(structs.PREPARE_MAMBA, node.xbc, x=node.xbc, y=node.dt, out=prepared, recurrent=slots, weights=weights)
    build.add(structs.MAMBA, node, x=prepared, out=node, recurrent=slots, weights=weights)


def _describe_states(
    build: Builder, node: ops.Recurrent, key_heads: int, key_size: int, heads: int, *, tiled: bool = False
) -> structs.Recurrent:
    """The slots that native/kernels/recurrent.h describes."""
    size = node.width // heads
    tiles = heads * key_size * (size + -size % _TILE_COLUMNS)
    updates = build.limits.tentative * (key_heads * key_size + node.width + 2 * heads)
    sizes = {"key_heads": key_heads, "key_size": key_size, "value_heads": heads, "value_size": size, "tiled": tiled}
    return _describe_slots(build, node, tiles + updates, **sizes)


def _describe_slots(build: Builder, node: ops.Recurrent, floats: int, **sizes: int) -> structs.Recurrent:
    floats += -floats % 16  # so that every slot begins a cache line
    build.slot_bytes[node.name] = 4 * floats
    return structs.Recurrent(index=len(build.caches) + len(build.slot_bytes) - 1, slot_floats=floats, **sizes)


LOWERINGS: dict[type[Node], Callable[[Builder, Any], None]] = {
    ops.CausalConv: _convolve,
    ops.GatedDelta: _delta,
    ops.Mamba2: _mamba,
}
