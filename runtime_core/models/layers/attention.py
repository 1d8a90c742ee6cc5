"""Attention as a layer's mixer: grouped heads, RoPE, and optionally a window, norms, sinks, a gate and shared KV."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.family import Family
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
    keys_as_values: bool = False  # whether the key projection gives the values too
    shares_kv: bool = False  # whether it has no KV of its own, and reads that of the latest layer with its window

    @classmethod
    def read(cls, settings: Settings, family: Family, *, layers: int, ctx_size: int | None) -> list["AttentionMixer"]:
        """Read and check the attention of each layer."""
        refuse_extensions(settings)
        first_shared = layers - settings.count("num_kv_shared_layers") if family.shares_kv else layers
        keys_as_values = family.shares_kv and bool(settings.get("attention_k_eq_v", bool))
        ropes: dict[tuple[bool, int], Rope] = {}
        mixers = []
        for index, window in enumerate(_windows(settings, family, layers)):
            own = family.layer_settings(settings, index)
            heads, kv_heads, head_size = _read_heads(own)
            scale = (family.query_size(own) or head_size) ** -0.5
            rope = None
            if family.rotated(own, index):
                if (kind := (bool(window), head_size)) not in ropes:
                    ropes[kind] = Rope(own, family, head_size, windowed=bool(window), ctx_size=ctx_size)
                rope = ropes[kind]
            if window and rope and rope.longest_context and window >= rope.longest_context:
                window = None  # no sequence can reach it, and not every device has windows
            mixer = cls(
                heads=heads,
                kv_heads=kv_heads,
                head_size=head_size,
                scale=own.positive("attention_multiplier", float, scale) if family.multipliers else scale,
                window=window,
                rope=rope,
                keys_as_values=keys_as_values and not window,
                shares_kv=index >= first_shared,
            )
            mixers.append(mixer)
        _check_sharing(settings, mixers)
        return mixers

    def mix(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.self_attn"
        q, *kv = self._read_qkv(build, name, x)
        gate = None
        if build.family.gated_attention:  # each head's query is followed by its gate
            q, gate = map(q.reordered, grouped_rows(self.heads, [self.heads * self.head_size] * 2))
        queries = self._rotated(build, f"{name}.q", self._projected(build, f"{name}.q_proj", x, q))
        queries, scale = self._scaled(name, queries)
        if not self.shares_kv:
            build.caches[self.window] = self._cache(build, name, x, kv)
        attend: Callable[..., Node] = partial(ops.Attention, causal=self.causal)
        if build.family.sinks:
            attend = partial(ops.SinkAttention, sinks=build.tensors.vector(f"{name}.sinks", self.heads))
        attended = attend(name=name, queries=queries, cache=build.caches[self.window], scale=scale, window=self.window)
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
        if self.shares_kv and not fused:
            widths = {"q_proj": query_width}
        elif self.keys_as_values and not fused:
            del widths["v_proj"]
        if self.shares_kv:  # the published files have these all the same
            build.tensors.ignore(*(f"{name}.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")))
        return build.read_projections(name, x, widths, fused=fused, needs_bias=build.family.qkv_biases)

    def _cache(self, build: NodeBuilder, name: str, x: Node, weights: list[LinearWeights]) -> ops.KVWrite:
        """Project `x` to keys and values, and store them. If `weights` has only the keys', they serve for both."""
        keys = self._projected(build, f"{name}.k_proj", x, weights[0])
        values = build.product(f"{name}.v_proj", x, weights[1]) if weights[1:] else keys
        if build.family.value_norm:
            values = build.norm_without_gain(f"{name}.v_norm", values, self.head_size)
        keys = self._rotated(build, f"{name}.k", keys)
        return ops.KVWrite(name=f"{name}.kv", keys=keys, values=values, head_size=self.head_size)

    def _projected(self, build: NodeBuilder, name: str, x: Node, weights: LinearWeights) -> Node:
        """Project `x` to queries or keys, in the order that `RoPE` needs."""
        heads = weights.weight.rows // self.head_size
        if self.rope and build.family.interleaved_rope:
            weights = weights.reordered(self.rope.pairs_to_halves(heads))
        if self.rope and self.rope.is_partial:
            weights = weights.reordered(self.rope.partial_to_whole(heads))
        return build.product(name, x, weights)

    def _rotated(self, build: NodeBuilder, name: str, x: Node) -> Node:
        """Normalise queries or keys if the family does, and apply RoPE."""
        rope = self.rope
        if build.family.qk_norm:
            order = rope.partial_to_whole(x.width // self.head_size) if rope and rope.is_partial else None
            x = build.norm(f"{name}_norm", x, self.head_size if build.family.qk_norm == "head" else None, order)
        return ops.RoPE(name=f"{name}_proj.rope", x=x, frequencies=build.rope_frequencies(rope)) if rope else x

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


def read_head_size(settings: Settings, name: str, default: int | None = None) -> int:
    size = settings.positive(name, int, default)
    if size % 2 or not 0 < size <= _LARGEST_HEAD:
        raise settings.wrong(name, f"an even number up to {_LARGEST_HEAD}")
    return size


def refuse_extensions(settings: Settings) -> None:
    if settings.get("attn_logit_softcapping", float):
        raise unsupported(settings.path, "a cap on attention scores", "plain attention")
    if settings.get("use_bidirectional_attention", bool) or settings.get("is_causal", bool) is False:
        raise unsupported(settings.path, "bidirectional attention", "causal attention")


def _read_heads(settings: Settings) -> tuple[int, int, int]:
    """The numbers of query heads and of KV heads, and their size."""
    heads = settings.positive("num_attention_heads", int)
    kv_heads = settings.positive("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise settings.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
    return heads, kv_heads, read_head_size(settings, "head_dim", settings.positive("hidden_size", int) // heads)


def _check_sharing(settings: Settings, mixers: list[AttentionMixer]) -> None:
    latest = {mixer.window: mixer.describe() for mixer in mixers if not mixer.shares_kv}
    if any(mixer.shares_kv and latest.get(mixer.window) != mixer.describe() for mixer in mixers):
        wanted = "such that each layer that shares KV follows one with its own, of the same kind and sizes"
        raise settings.wrong("num_kv_shared_layers", wanted)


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
