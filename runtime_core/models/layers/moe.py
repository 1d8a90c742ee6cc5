"""The mixture of experts (MoE): a router picks a few of many small MLPs for each token, and adds their results."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from runtime_core.formats import Settings
from runtime_core.graph import Node, ops
from runtime_core.models.family import Family, Mixture
from runtime_core.models.layers.builder import NodeBuilder
from runtime_core.models.layers.experts import ClampedExperts, Matrices, RoutedExperts
from runtime_core.models.layers.mlp import Activation, DenseMLP, read_activation
from runtime_core.models.layers.router import Router
from runtime_core.models.tensors import with_values


@dataclass(frozen=True, kw_only=True)
class GatedSharedExpert:
    """Qwen's shared expert, which every token takes with a weight of its own: a mixture of one expert."""

    hidden_width: int

    def apply(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.mlp.shared_expert"
        stored = build.tensors.peek(f"{name}_gate.weight")
        shape = (x.width,) if stored and len(stored.shape) == 1 else (1, x.width)  # GGUF drops the 1
        router = replace(build.tensors.take(f"{name}_gate.weight", *shape), shape=(1, x.width))

        def read(part: str, rows: int, columns: int) -> Matrices:
            return (build.quantised(build.tensors.take(f"{name}.{part}_proj.weight", rows, columns)),)

        return ops.Experts(
            name=name,
            x=x,
            routing=ops.Sigmoid(name=f"{name}.routing", x=ops.Linear(name=f"{name}_gate", x=x, weight=router)),
            active=1,
            gate=read("gate", self.hidden_width, x.width),
            up=read("up", self.hidden_width, x.width),
            down=read("down", x.width, self.hidden_width),
            activation="silu",
        )


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    router: Router
    experts: RoutedExperts | ClampedExperts
    shared: DenseMLP | GatedSharedExpert | None  # the shared experts as one MLP, which every token takes
    latent_width: int  # to which rows are projected for the routed experts, or 0
    has_own_stage: ClassVar[bool] = True

    @classmethod
    def read(cls, settings: Settings, family: Family, mixture: Mixture) -> "MixtureOfExperts":
        width = settings.positive(mixture.width_setting, int)
        activation = read_activation(settings, family)
        router = Router.read(settings, mixture)
        experts: RoutedExperts | ClampedExperts
        if mixture.clamped:
            experts = ClampedExperts(
                count=router.experts,
                active=router.active,
                hidden_width=width,
                limit=settings.positive("swiglu_limit", float, 7.0),
                steepness=settings.positive("swiglu_alpha", float, 1.702),
            )
        else:
            experts = RoutedExperts(
                count=router.experts, active=router.active, hidden_width=width, activation=activation
            )
        return cls(
            router=router,
            experts=experts,
            shared=_read_shared(settings, mixture, width, activation),
            latent_width=settings.count("moe_latent_size") if mixture.latent else 0,
        )

    def apply(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.mlp"
        routing = self.router.apply(build, f"{name}.gate", x)
        latent = build.linear(f"{name}.fc1_latent_proj", x, self.latent_width) if self.latent_width else x
        routed = self.experts.apply(build, f"{name}.experts", latent, routing)
        if self.latent_width:
            routed = build.linear(f"{name}.fc2_latent_proj", routed, x.width)
        if self.shared is None:
            return routed
        return ops.Add(name=name, left=routed, right=self.shared.apply(build, layer, x))

    def describe(self) -> dict[str, Any]:
        return {
            "experts": self.router.experts,
            "active_experts": self.router.active,
            "shared_experts": self.shared and max(1, self.shared.hidden_width // self.experts.hidden_width),
            "expert_width": self.experts.hidden_width,
        }


@dataclass(frozen=True, kw_only=True)
class MLPBesideExperts:
    """Gemma 4's dense MLP and experts, each between norms of its own. So it takes the residual stream as it is."""

    mlp: DenseMLP
    moe: MixtureOfExperts
    has_own_stage: ClassVar[bool] = True

    def apply(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        dense = self.mlp.apply(build, layer, build.norm(f"{layer}.pre_feedforward_layernorm", x))
        normed = build.norm(f"{layer}.pre_feedforward_layernorm_2", x)
        routed = self.moe.experts.apply(build, f"{layer}.mlp.experts", normed, self._routing(build, layer, x))
        return ops.Add(
            name=f"{layer}.mlp",
            left=build.norm(f"{layer}.post_feedforward_layernorm_1", dense),
            right=build.norm(f"{layer}.post_feedforward_layernorm_2", routed),
        )

    def describe(self) -> dict[str, Any]:
        return self.mlp.describe() | self.moe.describe()

    def _routing(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.router"
        gain = build.tensors.take(f"{name}.scale", x.width)
        gain = with_values(gain, gain.to_float() * np.float32(x.width**-0.5))
        normed = ops.RMSNorm(name=f"{name}.norm", x=x, gain=gain, epsilon=build.epsilon)
        routing = self.moe.router.apply(build, f"{layer}.mlp.gate", normed)
        factors = build.tensors.take(f"{name}.per_expert_scale", routing.width).to_float()[0]
        return ops.ScaleColumns(name=name, x=routing, factors=factors)


def _read_shared(
    settings: Settings, mixture: Mixture, expert_width: int, activation: Activation
) -> DenseMLP | GatedSharedExpert | None:
    if mixture.gated_shared_expert:
        return GatedSharedExpert(hidden_width=settings.positive("shared_expert_intermediate_size", int))
    width = expert_width * settings.count("n_shared_experts") if mixture.shared_experts else 0
    if mixture.shared_width_setting:
        width = settings.count(mixture.shared_width_setting)
    return DenseMLP(hidden_width=width, activation=activation, module="mlp.shared_experts") if width else None
