"""Gated DeltaNet as a layer's mixer: a short convolution, the gated delta rule, and a gated norm."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.layers.builder import LinearWeights, NodeBuilder
from runtime_core.models.layers.short_conv import read_taps
from runtime_core.models.tensors import grouped_rows


@dataclass(frozen=True, kw_only=True)
class DeltaNetMixer:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @classmethod
    def read(cls, settings: Settings) -> "DeltaNetMixer":
        if (gate := settings.get("output_gate_type", str)) not in (None, "silu", "swish"):
            raise unsupported(settings.path, f"the output gate {gate!r:.60}", "a SiLU gate")
        key_heads = settings.positive("linear_num_key_heads", int)
        value_heads = settings.positive("linear_num_value_heads", int)
        if value_heads % key_heads:
            raise settings.wrong("linear_num_key_heads", f"a divisor of the {value_heads} value heads")
        return cls(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=settings.positive("linear_key_head_dim", int),
            value_size=settings.positive("linear_value_head_dim", int),
            taps=read_taps(settings, "linear_conv_kernel_dim"),
        )

    def mix(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.linear_attn"
        weights = (*self._read_qkv_and_z(build, name, x), *self._read_b_and_a(build, name, x))
        parts = zip(("qkv", "z", "b", "a"), weights, strict=True)
        qkv, z, b, a = (build.product(f"{name}.in_proj_{part}", x, each) for part, each in parts)
        mixed = ops.GatedDelta(
            name=name,
            qkv=ops.SiLU(name=f"{name}.act", x=build.convolution(f"{name}.conv1d", qkv, self.taps)),
            a=a,
            b=b,
            rate=build.decay_rates(name, self.value_heads),
            bias=build.tensors.take(f"{name}.dt_bias", self.value_heads),
            key_heads=self.key_heads,
            key_size=self.key_size,
            # No converter tiles Qwen3-Next, whose b and a are fused, though Ollama's labels it as Qwen3.5.
            tiled=build.family.tiled_value_heads and f"{name}.in_proj_ba.weight" not in build.tensors,
        )
        gain = build.tensors.take(f"{name}.norm.weight", self.value_size)  # the one gain that has no offset
        normed = ops.RMSNorm(name=f"{name}.norm", x=mixed, gain=gain, epsilon=build.epsilon)
        return ops.Multiply(name=f"{name}.gated", left=ops.SiLU(name=f"{name}.gate", x=z), right=normed)

    def project(self, build: NodeBuilder, layer: str, mixed: Node, width: int) -> Node:
        return build.linear(f"{layer}.linear_attn.out_proj", mixed, width)

    def describe(self) -> dict[str, Any]:
        return {"recurrence": "gated delta net"}

    def _read_qkv_and_z(self, build: NodeBuilder, name: str, x: Node) -> list[LinearWeights]:
        keys = self.key_heads * self.key_size
        values = self.value_heads * self.value_size
        if f"{name}.in_proj_qkvz.weight" not in build.tensors:
            return _apart_or_joined(build, name, x, {"qkv": 2 * keys + values, "z": values})
        # Qwen3-Next has q, k, v and z for each key head in turn.
        fused = build.read_linear(f"{name}.in_proj_qkvz", x, 2 * keys + 2 * values)
        *qkv, z = grouped_rows(self.key_heads, [keys, keys, values, values])
        return [fused.reordered(np.concatenate(qkv)), fused.reordered(z)]

    def _read_b_and_a(self, build: NodeBuilder, name: str, x: Node) -> list[LinearWeights]:
        heads = self.value_heads
        if f"{name}.in_proj_ba.weight" not in build.tensors:
            return _apart_or_joined(build, name, x, {"b": heads, "a": heads})
        fused = build.read_linear(f"{name}.in_proj_ba", x, 2 * heads)
        return [fused.reordered(rows) for rows in grouped_rows(self.key_heads, [heads, heads])]


def _apart_or_joined(build: NodeBuilder, name: str, x: Node, widths: dict[str, int]) -> list[LinearWeights]:
    """Read two projections, which newer GGUF files join end to end."""
    joined = "_".join(["in_proj", *widths])
    fused = joined if f"{name}.{joined}.weight" in build.tensors else None
    return build.read_projections(name, x, {f"in_proj_{part}": n for part, n in widths.items()}, fused=fused)
