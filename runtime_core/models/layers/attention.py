"""Attention as a layer's mixer: grouped heads, RoPE, and optionally a sliding window, QK norms and a gate."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.families import Family
from runtime_core.models.layers.builder import LinearWeights, NodeBuilder
from runtime_core.models.rope import Rope
from runtime_core.models.tensors import grouped_rows

_LARGEST_HEAD = 4096


@dataclass(frozen=True, kw_only=True)
class AttentionMixer:
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores, before RoPE's amplitude
    window: int | None
    rope: Rope | None
    causal: bool = True

    @classmethod
    def read(cls, settings: Settings, family: Family, *, layers: int, ctx_size: int | None) -> list["AttentionMixer"]:
        """Read and check the attention of each layer."""
        _refuse_extensions(settings)
        heads = settings.positive("num_attention_heads", int)
        head_size = settings.positive("head_dim", int, settings.positive("hidden_size", int) // heads)
        kv_heads = settings.positive("num_key_value_heads", int, heads)
        if heads % kv_heads:
            raise settings.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
        if head_size % 2 or not 0 < head_size <= _LARGEST_HEAD:
            raise settings.wrong("head_dim", f"an even number up to {_LARGEST_HEAD}")
        scale = (family.query_size(settings) or head_size) ** -0.5
        if family.multipliers:
            scale = settings.positive("attention_multiplier", float, scale)
        windows = _windows(settings, family, layers)
        ropes = {
            windowed: Rope(settings, family, head_size, windowed=windowed, ctx_size=ctx_size)
            for windowed in set(map(bool, windows))
        }
        mixers = []
        for index, window in enumerate(windows):
            rope = ropes[bool(window)] if family.rotated(settings, index) else None
            if window and rope and rope.longest_context and window >= rope.longest_context:
                window = None  # no sequence can reach it, and not every device has windows
            mixers.append(
                cls(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=scale, window=window, rope=rope)
            )
        return mixers

    def mix(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.self_attn"
        q, k, v = self._read_qkv(build, name, x)
        gate = None
        if build.family.gated_attention:  # each head's query is followed by its gate
            q, gate = map(q.reordered, grouped_rows(self.heads, [self.heads * self.head_size] * 2))
        queries = self._rotated(build, f"{name}.q", x, q)
        keys = self._rotated(build, f"{name}.k", x, k)
        values = build.product(f"{name}.v_proj", x, v)
        cache = ops.KVWrite(name=f"{name}.kv", keys=keys, values=values, head_size=self.head_size)
        queries, scale = self._scaled(name, queries)
        attended = ops.Attention(
            name=name, queries=queries, cache=cache, scale=scale, causal=self.causal, window=self.window
        )
        if gate is None:
            return attended
        opening = ops.Sigmoid(name=f"{name}.gate", x=build.product(f"{name}.gate_proj", x, gate))
        return ops.Multiply(name=f"{name}.gated", left=opening, right=attended)

    def project(self, build: NodeBuilder, layer: str, mixed: Node, width: int) -> Node:
        return build.linear(f"{layer}.self_attn.o_proj", mixed, width)

    def describe(self) -> dict[str, Any]:
        return {"heads": self.heads, "kv_heads": self.kv_heads, "head_size": self.head_size}

    def _read_qkv(self, build: NodeBuilder, name: str, x: Node) -> list[LinearWeights]:
        kv_width = self.kv_heads * self.head_size
        query_width = self.heads * self.head_size * (2 if build.family.gated_attention else 1)
        widths = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        # A file of any family may fuse the three. If it has neither form, the error names the family's own.
        expects_fused = build.family.fused_projections and f"{name}.q_proj.weight" not in build.tensors
        fused = "qkv_proj" if expects_fused or f"{name}.qkv_proj.weight" in build.tensors else None
        return build.read_projections(name, x, widths, fused=fused, needs_bias=build.family.qkv_biases)

    def _rotated(self, build: NodeBuilder, name: str, x: Node, weights: LinearWeights) -> Node:
        """Project `x` to queries or keys, normalise them if the family does, and apply RoPE."""
        heads = weights.weight.rows // self.head_size
        order = None
        if self.rope and build.family.interleaved_rope:
            weights = weights.reordered(self.rope.pairs_to_halves(heads))
        if self.rope and self.rope.is_partial:
            order = self.rope.partial_to_whole(heads)
            weights = weights.reordered(order)
        x = build.product(f"{name}_proj", x, weights)
        if build.family.qk_norm:
            x = build.norm(f"{name}_norm", x, self.head_size if build.family.qk_norm == "head" else None, order)
        if self.rope:
            x = ops.RoPE(name=f"{name}_proj.rope", x=x, frequencies=build.rope_frequencies(self.rope))
        return x

    def _scaled(self, name: str, queries: Node) -> tuple[Node, float]:
        """Apply RoPE's factors. Returns the queries and the scale of the scores.

        The amplitude lengthens rotated queries and keys alike, so its square can be applied once, to either.
        """
        rope = self.rope
        if rope is None:
            return queries, self.scale
        if rope.position_scaling:
            beta, interval = rope.position_scaling
            queries = ops.ScaleByPosition(name=f"{name}.q_by_position", x=queries, beta=beta, interval=interval)
        if rope.is_partial and rope.amplitude != 1:
            factors = np.where(rope.is_rotated(self.heads), rope.amplitude**2, 1).astype(np.float32)
            return ops.ScaleColumns(name=f"{name}.q_amplitude", x=queries, factors=factors), self.scale
        return queries, self.scale * rope.amplitude**2


def _refuse_extensions(settings: Settings) -> None:
    if settings.get("attn_logit_softcapping", float):
        raise unsupported(settings.path, "a cap on attention scores", "plain attention")
    if settings.get("use_bidirectional_attention", bool) or settings.get("is_causal", bool) is False:
        raise unsupported(settings.path, "bidirectional attention", "causal attention")


def _windows(settings: Settings, family: Family, layers: int) -> list[int | None]:
    """Each layer's sliding window, or None where it attends to the whole sequence."""
    turned_off = settings.get("use_sliding_window", bool) is False
    if family.windowed is None or turned_off or not settings.get("sliding_window", int):
        return [None] * layers
    window = settings.positive("sliding_window", int)
    kinds = settings.list_of("layer_types", str)
    if not kinds:
        return [window if family.windowed(settings, layer) else None for layer in range(layers)]
    if others := set(kinds) - {"sliding_attention", "full_attention"}:
        raise unsupported(settings.path, f"layers of the type {min(others)!r:.60}", "sliding or full attention")
    if len(kinds) != layers:
        raise settings.wrong("layer_types", f"a list of {layers}")
    return [window if kind == "sliding_attention" else None for kind in kinds]
