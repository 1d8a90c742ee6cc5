"""Attention of a fixed number of tokens to a whole context, under a mask that the host makes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import ops
from runtime_core_openvino.static.past import cache_name
from runtime_core_openvino.vendor import op, parameter

_HIDDEN = np.finfo(np.float16).min  # not infinity, which the NPU's 16-bit arithmetic would turn into NaN


class Mask(NamedTuple):
    """The settings of an attention mask. Layers with equal settings share one mask input."""

    causal: bool
    window: int | None

    @classmethod
    def of(cls, node: ops.BaseAttention) -> "Mask":
        return cls(not isinstance(node, ops.Attention) or node.causal, node.window)

    @property
    def name(self) -> str:
        return f"mask.{self.causal}.{self.window}"

    def values(self, past: int, count: int, tokens: int, context: int) -> NDArray[np.float32]:
        """The additive mask for `count` real tokens, padded to `tokens`, that follow `past` earlier ones.

        Its shape is [1, 1, tokens, context + tokens]: the columns are the past's slots and then the step's own tokens.
        A padding row sees only itself.
        """
        query_positions = past + np.arange(tokens)
        positions = np.concatenate([np.arange(context), query_positions])
        is_real_key = np.concatenate([np.arange(context) < past, np.arange(tokens) < count])
        is_real_query = query_positions < past + count
        seen = is_real_key & is_real_query[:, None]
        distance = query_positions[:, None] - positions
        if self.causal:
            seen &= distance >= 0
        if self.window is not None:
            seen &= abs(distance) < self.window
        seen[np.arange(tokens), context + np.arange(tokens)] = True
        return np.where(seen, np.float32(0), _HIDDEN)[None, None]


class StaticAttention:
    """Builds attention that takes each layer's past KV as inputs, and returns only the step's new KV as results."""

    def __init__(self, tokens: int, context: int, kv_type: type) -> None:
        self._tokens = tokens
        self._context = context
        self._kv_type = kv_type
        self._masks: dict[Mask, Any] = {}
        self._caches: dict[ops.KVWrite, list[Any]] = {}
        self.parameters: list[Any] = []
        self.results: list[Any] = []

    def attend(self, node: ops.BaseAttention, queries: Any, keys: Any, values: Any, *two_way: Any) -> Any:
        # Query heads that share a KV head are stacked as extra rows of that head, so that KV is not repeated.
        heads = node.cache.heads
        size = node.cache.head_size
        group = node.heads // node.cache.heads
        stacked = op.reshape(self._by_head(queries, node.heads, size), [1, heads, group * self._tokens, size], False)
        mask = op.concat([self._mask(Mask.of(node))] * group, 2)
        if node.cache not in self._caches:
            self._caches[node.cache] = [self._append_to_past(new, heads, size) for new in (keys, values)]
        caches = self._caches[node.cache]
        if isinstance(node, ops.SinkAttention):  # a sink is a key and a value of zeros, whose mask is its score
            caches = [op.concat([x, op.constant(np.zeros((1, heads, 1, size), np.float32))], 2) for x in caches]
            sinks = op.constant(node.sinks.to_float().repeat(self._tokens).reshape(1, heads, -1, 1))
            mask = op.concat([op.tile(mask, [1, heads, 1, 1]), sinks], 3)
        mixed = op.scaled_dot_product_attention(stacked, *caches, mask, op.constant(np.float32(node.scale)))
        by_token = op.transpose(op.reshape(mixed, [1, node.heads, self._tokens, size], False), [0, 2, 1, 3])
        return op.reshape(by_token, [self._tokens, node.width], False)

    def _append_to_past(self, new: Any, heads: int, size: int) -> Any:
        past = parameter(cache_name(len(self.results)), [1, heads, self._context, size], self._kv_type)
        self.parameters.append(past)
        self.results.append(op.convert(self._by_head(new, heads, size), self._kv_type))
        return op.convert(op.concat([past, self.results[-1]], 2), np.float32)

    def _by_head(self, x: Any, heads: int, size: int) -> Any:
        return op.transpose(op.reshape(x, [1, self._tokens, heads, size], False), [0, 2, 1, 3])

    def _mask(self, mask: Mask) -> Any:
        if mask not in self._masks:
            self._masks[mask] = parameter(mask.name, [1, 1, self._tokens, self._context + self._tokens], np.float32)
            self.parameters.append(self._masks[mask])
        return self._masks[mask]
