"""The dense feed-forward network: `down(activation(gate(x)) * up(x))`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.families import Family
from runtime_core.models.layers.builder import NodeBuilder

Activation = Literal["silu", "gelu"]

_OPERATIONS: dict[Activation, type[ops.SiLU | ops.GELU]] = {"silu": ops.SiLU, "gelu": ops.GELU}
_SAME_ACTIVATION = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}


@dataclass(frozen=True, kw_only=True)
class DenseMLP:
    hidden_width: int
    activation: Activation
    module: str = "mlp"  # its name within the layer
    has_own_stage: ClassVar[bool] = False

    @classmethod
    def read(cls, settings: Settings, family: Family) -> "DenseMLP":
        activation = read_activation(settings, family)
        return cls(hidden_width=settings.positive("intermediate_size", int), activation=activation)

    def apply(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.{self.module}"
        widths = dict.fromkeys(("gate_proj", "up_proj"), self.hidden_width)
        fused = "gate_up_proj" if build.family.fused_projections else None
        gate, up = build.read_projections(name, x, widths, fused=fused)
        active = _OPERATIONS[self.activation](name=f"{name}.act", x=build.product(f"{name}.gate_proj", x, gate))
        gated = ops.Multiply(name=f"{name}.gated", left=active, right=build.product(f"{name}.up_proj", x, up))
        return build.linear(f"{name}.down_proj", gated, x.width)

    def describe(self) -> dict[str, Any]:
        return {"feed_forward_width": self.hidden_width}


def read_activation(settings: Settings, family: Family) -> Activation:
    """Return the family's activation, and refuse a model that states another."""
    stated = settings.get("hidden_act" if family.activation == "silu" else "hidden_activation", str)
    if stated and _SAME_ACTIVATION.get(stated, stated) != family.activation:
        raise unsupported(settings.path, f"the activation {stated!r:.60}", family.activation)
    return "silu" if family.activation == "silu" else "gelu"
