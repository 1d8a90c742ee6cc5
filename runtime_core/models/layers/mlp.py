"""The dense feed-forward network: `down(activation(gate(x)) * up(x))`, or with no gate `down(relu(up(x)) ** 2)`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.family import Family
from runtime_core.models.layers.builder import NodeBuilder

Activation = Literal["silu", "gelu", "relu2"]

_OPERATIONS: dict[Activation, type[ops.SiLU | ops.GELU]] = {"silu": ops.SiLU, "gelu": ops.GELU}
_SAME_ACTIVATION = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
# For each activation's name in transformers, ours, and the setting in which its families state it.
_ACTIVATIONS: dict[str, tuple[Activation, str]] = {
    "silu": ("silu", "hidden_act"),
    "gelu_pytorch_tanh": ("gelu", "hidden_activation"),
    "relu2": ("relu2", "mlp_hidden_act"),
}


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
        if self.activation == "relu2":
            positive = ops.ReLU(name=f"{name}.act", x=build.linear(f"{name}.up_proj", x, self.hidden_width))
            squared = ops.Multiply(name=f"{name}.squared", left=positive, right=positive)
            return build.linear(f"{name}.down_proj", squared, x.width)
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
    activation, setting = _ACTIVATIONS[family.activation]
    stated = settings.get(setting, str)
    if stated and _SAME_ACTIVATION.get(stated, stated) != family.activation:
        raise unsupported(settings.path, f"the activation {stated!r:.60}", family.activation)
    return activation
