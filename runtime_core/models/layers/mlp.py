"""The dense feed-forward network: `down(activation(gate(x)) * up(x))`."""

from dataclasses import dataclass
from typing import Any

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.families import Family
from runtime_core.models.layers.builder import NodeBuilder

_ACTIVATIONS: dict[str, type[ops.SiLU | ops.GELU]] = {"silu": ops.SiLU, "gelu_pytorch_tanh": ops.GELU}
_SAME_ACTIVATION = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


@dataclass(frozen=True, kw_only=True)
class DenseMLP:
    hidden_width: int

    @classmethod
    def read(cls, settings: Settings, family: Family) -> "DenseMLP":
        activation = settings.get("hidden_act" if family.activation == "silu" else "hidden_activation", str)
        if activation and _SAME_ACTIVATION.get(activation, activation) != family.activation:
            raise unsupported(settings.path, f"the activation {activation!r:.60}", family.activation)
        if settings.get("num_local_experts", int):
            raise unsupported(settings.path, "a mixture of experts", "dense layers")
        return cls(hidden_width=settings.positive("intermediate_size", int))

    def apply(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.mlp"
        widths = dict.fromkeys(("gate_proj", "up_proj"), self.hidden_width)
        fused = "gate_up_proj" if build.family.fused_projections else None
        gate, up = build.read_projections(name, x, widths, fused=fused)
        activation = _ACTIVATIONS[build.family.activation]
        active = activation(name=f"{name}.act", x=build.product(f"{name}.gate_proj", x, gate))
        gated = ops.Multiply(name=f"{name}.gated", left=active, right=build.product(f"{name}.up_proj", x, up))
        return build.linear(f"{name}.down_proj", gated, x.width)

    def describe(self) -> dict[str, Any]:
        return {"feed_forward_width": self.hidden_width}
