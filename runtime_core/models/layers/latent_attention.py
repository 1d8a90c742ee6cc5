"""Multi-head latent attention (MLA) as a layer's mixer: keys and values are projections of one small cached row."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from runtime_core.formats import Settings
from runtime_core.graph import Node, Weight, ops
from runtime_core.graph.derived import Transposed
from runtime_core.models.family import Family
from runtime_core.models.layers.attention import read_head_size, refuse_extensions
from runtime_core.models.layers.builder import LinearWeights, NodeBuilder
from runtime_core.models.rope import Rope
from runtime_core.models.tensors import grouped_rows, reorder_outputs


@dataclass(frozen=True, kw_only=True)
class LatentAttentionMixer:
    heads: int
    rank: int  # the latent's width
    query_rank: int  # the width through which queries are projected, or 0 if that is one step
    plain_size: int  # of the part of a query or key that has no RoPE
    rotated_size: int
    value_size: int
    rope: Rope
    interleaved: bool  # whether rows are stored for RoPE on adjacent pairs
    epsilon: float | None  # of its two norms, if it is not the model's
    window: ClassVar[None] = None

    @classmethod
    def read(cls, settings: Settings, family: Family, *, ctx_size: int | None) -> "LatentAttentionMixer":
        refuse_extensions(settings)
        rotated_size = read_head_size(settings, "qk_rope_head_dim")
        return cls(
            heads=settings.positive("num_attention_heads", int),
            rank=settings.positive("kv_lora_rank", int),
            query_rank=settings.count("q_lora_rank"),
            plain_size=read_head_size(settings, "qk_nope_head_dim"),
            rotated_size=rotated_size,
            value_size=read_head_size(settings, "v_head_dim"),
            rope=Rope(settings, family, rotated_size, windowed=False, ctx_size=ctx_size),
            interleaved=family.interleaved_rope or bool(settings.get("rope_interleave", bool)),
            epsilon=settings.get("latent_norm_eps", float),
        )

    def mix(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.self_attn"
        queries, rotated_queries = self._queries(build, name, x)
        widths = {"latent": self.rank, "rotated_key": self.rotated_size}
        latent, rotated_key = build.read_projections(name, x, widths, fused="kv_a_proj_with_mqa")
        key_up, value_up = self._read_expansions(build, name)
        return ops.LatentAttention(
            name=name,
            queries=queries,
            rotated_queries=build.scale(f"{name}.q_amplitude", rotated_queries, self.rope.amplitude**2),
            latent=self._norm(build, f"{name}.kv_a_layernorm", build.product(f"{name}.kv_a_proj", x, latent)),
            rotated_key=self._rotated(build, f"{name}.rotated_key", x, rotated_key),
            key_up=build.quantised(key_up),
            value_up=build.quantised(value_up),
            scale=(self.plain_size + self.rotated_size) ** -0.5 * self.rope.latent_score_factor,
        )

    def project(self, build: NodeBuilder, layer: str, mixed: Node, width: int) -> Node:
        return build.linear(f"{layer}.self_attn.o_proj", mixed, width)

    def describe(self) -> dict[str, Any]:
        return {"heads": self.heads, "head_size": self.plain_size + self.rotated_size, "latent_width": self.rank}

    def _queries(self, build: NodeBuilder, name: str, x: Node) -> tuple[Node, Node]:
        """The plain and the rotated part of each head's query."""
        if self.query_rank:
            x = self._norm(build, f"{name}.q_a_layernorm", build.linear(f"{name}.q_a_proj", x, self.query_rank))
        module = f"{name}.{'q_b_proj' if self.query_rank else 'q_proj'}"
        widths = [self.heads * self.plain_size, self.heads * self.rotated_size]
        plain, rotated = map(build.read_linear(module, x, sum(widths)).reordered, grouped_rows(self.heads, widths))
        return build.product(module, x, plain), self._rotated(build, f"{module}.rotated", x, rotated)

    def _rotated(self, build: NodeBuilder, name: str, x: Node, weights: LinearWeights) -> Node:
        if self.interleaved:
            weights = weights.reordered(self.rope.pairs_to_halves(weights.weight.rows // self.rotated_size))
        projected = build.product(name, x, weights)
        return ops.RoPE(name=f"{name}.rope", x=projected, frequencies=build.rope_frequencies(self.rope))

    def _norm(self, build: NodeBuilder, name: str, x: Node) -> Node:
        return replace(build.norm(name, x), epsilon=self.epsilon or build.epsilon)

    def _read_expansions(self, build: NodeBuilder, name: str) -> tuple[Weight, Weight]:
        """The operation's `key_up` and `value_up`. Newer GGUF files have just those, and others have them as one."""
        if f"{name}.k_b_proj.weight" in build.tensors:
            keys = build.tensors.take(f"{name}.k_b_proj.weight", self.heads, self.rank, self.plain_size)
            values = build.tensors.take(f"{name}.v_b_proj.weight", self.heads, self.value_size, self.rank)
            return replace(keys, shape=(keys.rows, keys.columns)), replace(values, shape=(values.rows, values.columns))
        widths = [self.heads * self.plain_size, self.heads * self.value_size]
        whole = build.tensors.take(f"{name}.kv_b_proj.weight", sum(widths), self.rank)
        keys, values = (reorder_outputs(whole, rows) for rows in grouped_rows(self.heads, widths))
        return Transposed.of(keys, self.heads), values
