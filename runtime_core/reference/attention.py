"""What attention, its caches and the rotations compute."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from runtime_core.backend import host_view, rope_angles
from runtime_core.graph import Node, ops
from runtime_core.reference.current import Array, Pass


def rope(node: ops.RoPE, current: Pass, x: Array) -> Array:
    angles = rope_angles(current.step.positions, node.frequencies)
    return _rotated(x, np.cos(angles), np.sin(angles))


def rotary(node: ops.Rotary, current: Pass, x: Array, turns: Array) -> Array:
    return _rotated(x, *np.split(turns[:, None], 2, axis=2))


def kv_write(node: ops.KVWrite, current: Pass, keys: Array, values: Array) -> Array:
    cache = host_view(current.state[node.name]).view(np.float32).reshape(-1, 2, node.heads, node.head_size)
    slots, _ = current.slots(node)
    cache[slots] = np.concatenate([keys, values], axis=1).reshape(-1, *cache.shape[1:])
    return cache


def attention(
    node: ops.BaseAttention, current: Pass, queries: Array, cache: Array, two_way: Array | None = None
) -> Array:
    result = np.empty_like(queries)
    heads, size = node.cache.heads, node.cache.head_size
    sinks = current.values(node.sinks).reshape(heads, -1, 1, 1) if isinstance(node, ops.SinkAttention) else -np.inf
    for slots, rows in _sequences(current, node.cache):
        # [KV heads, 1, length, head size] each, against [KV heads, query heads for each, tokens, head size]
        keys, values = cache[slots].transpose(1, 2, 0, 3)[:, :, None]
        own = queries[rows].reshape(-1, heads, node.heads // heads, size).transpose(1, 2, 0, 3)
        causal = node.causal if isinstance(node, ops.Attention) else two_way is None or not two_way[rows.start, 0]
        mixed = _mixed(own @ keys.swapaxes(2, 3) * node.scale, values, causal=causal, window=node.window, sinks=sinks)
        result[rows] = mixed.transpose(2, 0, 1, 3).reshape(-1, node.width)
    return result


def latent_attention(
    node: ops.LatentAttention, current: Pass, queries: Array, rotated_queries: Array, latent: Array, rotated_key: Array
) -> Array:
    def by_head(x: Array) -> Array:
        return x.reshape(len(x), node.heads, -1).swapaxes(0, 1)

    key_up = current.values(node.key_up).reshape(node.heads, node.rank, -1)
    value_up = current.values(node.value_up).reshape(node.heads, -1, node.rank)
    cache = host_view(current.state[node.name]).view(np.float32).reshape(-1, node.cached_width)
    cache[current.slots(node)[0]] = np.hstack([latent, rotated_key])
    absorbed = np.concatenate([by_head(queries) @ key_up.swapaxes(1, 2), by_head(rotated_queries)], axis=2)
    result = np.empty((len(queries), node.width), np.float32)
    for slots, rows in _sequences(current, node):
        mixed = _mixed(absorbed[:, rows] @ cache[slots].T * node.scale, cache[slots, : node.rank])
        result[rows] = (mixed @ value_up.swapaxes(1, 2)).swapaxes(0, 1).reshape(-1, node.width)
    return result


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    size = 2 * cos.shape[2]
    first, second = x.reshape(len(x), x.shape[1] // size, 2, size // 2).transpose(2, 0, 1, 3)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2).reshape(x.shape)


def _sequences(current: Pass, cache: Node) -> Iterator[tuple[Array, slice]]:
    """Each sequence's slots in the cache, and its rows in the step."""
    rows = (slice(start, stop) for start, stop in pairwise(current.step.starts.tolist()))
    return zip(current.slots(cache)[1], rows, strict=True)


def _mixed(
    scores: Array, values: Array, *, causal: bool = True, window: int | None = None, sinks: Array | float = -np.inf
) -> Array:
    """Weigh the values by the softmax of `scores`, [..., tokens, length], whose tokens are the sequence's last."""
    index = np.arange(scores.shape[-1])
    distance = index[-scores.shape[-2] :, None] - index
    if causal:
        np.copyto(scores, -np.inf, where=distance < 0)
    if window is not None:
        np.copyto(scores, -np.inf, where=abs(distance) >= window)
    highest = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
    weights = np.exp(scores - highest)
    return np.asarray(weights @ values / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - highest)))
