"""LFM2's gated short convolution as a layer's mixer: `out(C * conv(B * x))`."""

from dataclasses import dataclass
from typing import Any

from runtime_core.formats import Settings
from runtime_core.graph import Node, ops
from runtime_core.models.layers.builder import NodeBuilder

_MOST_TAPS = 64


@dataclass(frozen=True, kw_only=True)
class ShortConvMixer:
    taps: int

    @classmethod
    def read(cls, settings: Settings) -> "ShortConvMixer":
        return cls(taps=read_taps(settings, "conv_L_cache"))

    def mix(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.conv"
        widths = dict.fromkeys(("before", "after", "x"), x.width)
        parts = zip(widths, build.read_projections(name, x, widths, fused="in_proj"), strict=True)
        before, after, values = (build.product(f"{name}.in_proj.{part}", x, weights) for part, weights in parts)
        gated = ops.Multiply(name=f"{name}.input", left=before, right=values)
        return ops.Multiply(name=name, left=after, right=build.convolution(f"{name}.conv", gated, self.taps))

    def project(self, build: NodeBuilder, layer: str, mixed: Node, width: int) -> Node:
        return build.linear(f"{layer}.conv.out_proj", mixed, width)

    def describe(self) -> dict[str, Any]:
        return {"recurrence": "short convolution"}


def read_taps(settings: Settings, name: str) -> int:
    """The length of a convolution."""
    if not 2 <= (taps := settings.positive(name, int)) <= _MOST_TAPS:
        raise settings.wrong(name, f"from 2 to {_MOST_TAPS}")
    return taps
