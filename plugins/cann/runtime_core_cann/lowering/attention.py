"""Lowers RoPE, KV writes and attention.

CANN's fused attention operator takes sequence lengths from the host, and a capture would freeze them. It is therefore
given no lengths: each sequence's keys and values are gathered up to the length of its bucket, and a mask on the device
hides the excess.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from runtime_core.backend import rope_angles
from runtime_core.graph import ops
from runtime_core_cann.ascendcl.tensor import BOOL, INT32, Tensor
from runtime_core_cann.lowering.layout import BLOCK_SIZE, Group
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.plan import Plan

_ROTATE_HALVES = 0
_UNLIMITED = 2**31 - 1
_FULL_MASK = _HIGH_PRECISION = 0


def can_rotate(node: ops.RoPE) -> bool:
    return node.head_size < 896 and node.width // node.head_size < 1000 and not node.selected


def can_attend(node: ops.Attention) -> bool:
    size = node.cache.head_size
    return size % 16 == 0 and size <= 512 and node.heads <= min(256, 64 * node.cache.heads)


def cache_names(node: ops.KVWrite) -> tuple[str, str]:
    return f"{node.name}.keys", f"{node.name}.values"


def rope(node: ops.RoPE, plan: Plan, x: Tensor) -> Tensor:
    """Lower RoPE. The host computes the sines and cosines, since 16 bits cannot hold a large position or its angle."""

    def table(function: Callable[[Array], Array], step: PaddedStep) -> Array:
        return np.tile(function(rope_angles(step.spread(step.step.positions), node.frequencies)), 2)

    tokens = plan.layout.tokens
    size = node.head_size
    cos, sin = (
        plan.feed((function, node.frequencies.tobytes()), partial(table, function), plan.half, 1, tokens, 1, size)
        for function in (np.cos, np.sin)
    )
    heads = plan.cast(x, plan.half).reshape(1, tokens, -1, size)
    return plan.apply("RotaryPositionEmbedding", heads, cos, sin, _ROTATE_HALVES).reshape(*x.shape)


def kv_write(node: ops.KVWrite, plan: Plan, keys: Tensor, values: Tensor) -> list[Tensor]:
    windowed = node in plan.windowed
    fill = partial(PaddedStep.written_slots, windowed=windowed)
    slots = plan.feed(("written slots", windowed), fill, INT32, plan.layout.tokens)
    rows = plan.blocks[windowed] * BLOCK_SIZE
    caches = [Tensor.dense(name, plan.half, rows, node.width) for name in cache_names(node)]
    for cache, new in zip(caches, (keys, values), strict=True):
        plan.call("InplaceIndexCopy", cache, 0, slots, plan.cast(new, plan.half))
    return caches


def attention(node: ops.Attention, plan: Plan, queries: Tensor, caches: list[Tensor]) -> Tensor:
    queries = plan.cast(queries, plan.half)
    result = plan.new(plan.half, *queries.shape)
    for group in plan.layout.groups:
        by_head = group.sequences, group.tokens, node.heads, node.cache.head_size
        group_queries, group_result = (
            x.narrow(0, group.first_row, group.rows).reshape(*by_head) for x in (queries, result)
        )
        keys, values = (_gather(node.cache, plan, group, cache) for cache in caches)
        plan.call(
            "FusedInferAttentionScoreV2",
            *(group_queries, [keys], [values], None, _mask(node, plan, group)),
            *[None] * 19,  # unused inputs: lengths, quantisation, paging and shared prefixes
            *(node.heads, node.scale, _UNLIMITED, _UNLIMITED, b"BSND", node.cache.heads, _FULL_MASK, _HIGH_PRECISION),
            *(0, 0, False, 0, 0),  # the settings of those unused features
            *(group_result, None),
        )
    return result


def _gather(node: ops.KVWrite, plan: Plan, group: Group, cache: Tensor) -> Tensor:
    """Copy a group's keys or values out of their blocks, as [sequences, length, heads, head size]."""
    count = group.sequences * group.length
    windowed = node in plan.windowed
    fill = partial(PaddedStep.read_slots, group=group, windowed=windowed)
    slots = plan.feed(("read slots", group, windowed), fill, INT32, count)
    gathered = plan.new(cache.dtype, count, cache.shape[1])
    plan.call("IndexSelect", cache, 0, slots, gathered)
    return gathered.reshape(group.sequences, group.length, -1, node.head_size)


def _mask(node: ops.Attention, plan: Plan, group: Group) -> Tensor:
    fill = partial(PaddedStep.hidden, group=group, causal=node.causal, window=node.window)
    key = "mask", group, node.causal, node.window
    return plan.feed(key, fill, BOOL, group.sequences, 1, group.tokens, group.length)
