"""Lowers KV writes and attention, which reads the KV blocks where they are.

CANN's fused attention operator takes sequence lengths from the host, and a capture would freeze them. It is therefore
told that every sequence is as long as its bucket, and a mask on the device hides the excess.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from runtime_core.backend import round_up
from runtime_core.graph import ops
from runtime_core_cann.ascendcl.tensor import BOOL, F32, INT32, Tensor
from runtime_core_cann.lowering.layout import BLOCK_SIZE, KV_LAYOUT, Group
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.target import ATTENTION_V5
from runtime_core_cann.lowering.weights import dense

_UNLIMITED = 2**31 - 1
_FULL_MASK = _HIGH_PRECISION = 0


def can_attend(node: ops.BaseAttention) -> bool:
    if isinstance(node, ops.SpanAttention) and not isinstance(node.two_way, ops.Input):
        return False  # the host makes the mask, so it must know the spans
    size = _padded_size(node.cache)
    return size <= 512 and node.heads <= min(256, 64 * node.cache.heads) and node.cache.heads * size < 2**16


def cache_names(node: ops.KVWrite) -> tuple[str, str]:
    return f"{node.name}.keys", f"{node.name}.values"


def kv_write(node: ops.KVWrite, plan: Plan, keys: Tensor, values: Tensor) -> None:
    windowed = node in plan.windowed
    fill = partial(PaddedStep.written_slots, windowed=windowed)
    slots = plan.feed(("written slots", windowed), fill, INT32, plan.layout.tokens)
    for name, new in zip(cache_names(node), (keys, values), strict=True):
        rows = _padded_heads(node, plan, new).reshape(plan.layout.tokens, -1)
        plan.call("InplaceIndexCopy", plan.buffer(name, plan.half, rows.shape[1]), 0, slots, rows)


def attention(node: ops.BaseAttention, plan: Plan, queries: Tensor, *_: object) -> Tensor:
    queries = _padded_heads(node.cache, plan, queries)
    result = plan.new(plan.half, *queries.shape)
    sinks = dense(node.sinks, F32) if isinstance(node, ops.SinkAttention) else None
    is_v5 = plan.target.attention == ATTENTION_V5
    for group in plan.layout.groups:
        by_head = group.sequences, group.tokens, node.heads, -1
        group_queries, group_result = (
            x.narrow(0, group.first_row, group.rows).reshape(*by_head) for x in (queries, result)
        )
        length = group.length_within(node.window)
        keys, values = (_blocks(node, plan, name, group.sequences * length) for name in cache_names(node.cache))
        log_sums = plan.new(F32, group.sequences, node.heads, group.tokens, 1) if sinks else None
        plan.call(
            plan.target.attention,
            *(group_queries, [keys], [values], None, _mask(node, plan, group), None, (length,) * group.sequences),
            *[None] * 7,  # quantisation
            _block_tables(node, plan, group),
            *[None] * (16 if is_v5 else 9),  # padding, quantised KV and shared prefixes; in V5, MLA, sinks and ALiBi
            *(node.heads, node.scale, _UNLIMITED, _UNLIMITED, b"BSND", node.cache.heads, _FULL_MASK, _HIGH_PRECISION),
            *(BLOCK_SIZE, 0, bool(sinks), *[0] * (4 if is_v5 else 2)),  # the zeros are settings of the unused features
            *(group_result, log_sums),
        )
        if sinks and log_sums:
            _apply_sinks(plan, group_result, sinks, log_sums)
    return plan.cast(result.narrow(2, 0, node.cache.head_size), plan.half).reshape(*plan.shape_of(node))


def _apply_sinks(plan: Plan, result: Tensor, sinks: Tensor, log_sums: Tensor) -> None:
    """Scale the result in place by the share of the softmax that the sink leaves. Only V5 has an input for sinks.

    `log_sums` is the logarithm of each softmax's denominator.
    """
    by_token = log_sums.reshape(*log_sums.shape[:3]).transposed
    shares = plan.apply("Sigmoid", plan.add(by_token, sinks, -1))
    plan.call("InplaceCopy", result, plan.mul(result, shares.reshape(*shares.shape, 1)))


def _padded_size(cache: ops.KVWrite) -> int:
    return round_up(cache.head_size, KV_LAYOUT.head_alignment)


def _padded_heads(cache: ops.KVWrite, plan: Plan, x: Tensor) -> Tensor:
    """`x` as [rows, heads, size], with zeros up to a size that attention takes in prefill."""
    heads = plan.cast(x, plan.half).reshape(x.shape[0], -1, cache.head_size)
    if missing := _padded_size(cache) - cache.head_size:
        return plan.concat([heads, plan.fixed(np.zeros((*heads.shape[:2], missing), np.float32), plan.half)], 2)
    return heads


def _blocks(node: ops.BaseAttention, plan: Plan, name: str, slots_read: int) -> Tensor:
    """A cache as [blocks, block size, width]. It must seem to have every block that is read, repeated ones included."""
    cache = plan.buffer(name, plan.half, BLOCK_SIZE, node.cache.heads * _padded_size(node.cache))
    return replace(cache, shape=(max(cache.shape[0], slots_read // BLOCK_SIZE), *cache.shape[1:]))


def _block_tables(node: ops.BaseAttention, plan: Plan, group: Group) -> Tensor:
    windowed = node.cache in plan.windowed
    fill = partial(PaddedStep.read_blocks, group=group, window=node.window, windowed=windowed)
    blocks = group.length_within(node.window) // BLOCK_SIZE
    return plan.feed(("block tables", group, node.window, windowed), fill, INT32, group.sequences, blocks)


def _mask(node: ops.BaseAttention, plan: Plan, group: Group) -> Tensor:
    spans = node.two_way.name if isinstance(node, ops.SpanAttention) else None
    both_ways = isinstance(node, ops.Attention) and not node.causal

    def fill(padded: PaddedStep) -> Array:
        step = padded.step
        two_way = step.inputs[spans][step.starts[:-1], 0] != 0 if spans else np.full(len(step.past_lengths), both_ways)
        return padded.hidden(group, two_way=two_way, window=node.window)

    key = "mask", group, spans, both_ways, node.window
    return plan.feed(key, fill, BOOL, group.sequences, 1, group.tokens, group.length_within(node.window))
