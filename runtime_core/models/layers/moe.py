"""The mixture of experts (MoE): a router picks a few of many small MLPs for each token, and adds their results."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, Weight, ops
from runtime_core.models.families import Family, Mixture
from runtime_core.models.layers.builder import NodeBuilder
from runtime_core.models.layers.mlp import Activation, DenseMLP, read_activation
from runtime_core.models.tensors import split_outputs, unstack

_MOST_EXPERTS = 1024
_COUNT_SETTINGS = ("num_local_experts", "num_experts", "n_routed_experts")  # transformers takes any of them

Matrices = tuple[Weight, ...]  # one for each expert


@dataclass(frozen=True, kw_only=True)
class Router:
    """Turns a token's row into a weight for each expert, which is zero for all but the `active` chosen ones."""

    experts: int
    active: int
    sigmoid: bool
    renormalise: bool
    groups: int = 1
    active_groups: int = 1
    factor: float = 1  # on the weights

    @classmethod
    def read(cls, settings: Settings, mixture: Mixture) -> "Router":
        if (stated := settings.get("scoring_func", str)) not in (None, mixture.router):
            raise unsupported(settings.path, f"a router that scores by {stated!r:.60}", f"a {mixture.router} router")
        count_setting = next((name for name in _COUNT_SETTINGS if settings.get(name, int)), _COUNT_SETTINGS[0])
        experts = settings.positive(count_setting, int)
        if experts > _MOST_EXPERTS:
            raise settings.wrong(count_setting, f"at most {_MOST_EXPERTS}")
        sigmoid = mixture.router == "sigmoid"
        groups, active_groups = _read_groups(settings, experts) if sigmoid else (1, 1)
        active = settings.positive("num_experts_per_tok", int)
        if active > (choices := experts // groups * active_groups):
            raise settings.wrong("num_experts_per_tok", f"at most the {choices} experts that the router chooses from")
        renormalise = True if mixture.renormalises is None else settings.get("norm_topk_prob", bool)
        stated_factor = settings.get("routed_scaling_factor", float)  # in GGUF, 0 means none
        return cls(
            experts=experts,
            active=active,
            sigmoid=sigmoid,
            renormalise=bool(mixture.renormalises if renormalise is None else renormalise),
            groups=groups,
            active_groups=active_groups,
            factor=settings.positive("routed_scaling_factor", float) if sigmoid and stated_factor else 1,
        )

    def apply(self, build: NodeBuilder, name: str, x: Node) -> Node:
        # The router is small, and rounding it would change which experts run, so `quantize` leaves it alone.
        logits = ops.Linear(name=name, x=x, weight=build.tensors.take(f"{name}.weight", self.experts, x.width))
        routing: Node
        if self.sigmoid:
            routing = ops.SigmoidRouter(
                name=f"{name}.routing",
                logits=logits,
                bias=build.tensors.take(f"{name}.e_score_correction_bias", self.experts),
                active=self.active,
                renormalise=self.renormalise,
                groups=self.groups,
                active_groups=self.active_groups,
            )
        else:
            routing = ops.SoftmaxRouter(
                name=f"{name}.routing", logits=logits, active=self.active, renormalise=self.renormalise
            )
        return build.scale(f"{name}.scaled", routing, self.factor)


@dataclass(frozen=True, kw_only=True)
class GatedSharedExpert:
    """Qwen's shared expert, which every token takes with a weight of its own: a mixture of one expert."""

    hidden_width: int
    activation: Activation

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
            activation=self.activation,
        )


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    router: Router
    hidden_width: int  # of one expert
    activation: Activation
    shared: DenseMLP | GatedSharedExpert | None  # the shared experts as one MLP, which every token takes
    has_own_stage: ClassVar[bool] = True

    @classmethod
    def read(cls, settings: Settings, family: Family, mixture: Mixture) -> "MixtureOfExperts":
        width = settings.positive(mixture.width_setting, int)
        activation = read_activation(settings, family)
        shared: DenseMLP | GatedSharedExpert | None = None
        if mixture.gated_shared_expert:
            shared_width = settings.positive("shared_expert_intermediate_size", int)
            shared = GatedSharedExpert(hidden_width=shared_width, activation=activation)
        elif settings.get("n_shared_experts", int) and mixture.shared_experts:
            shared_width = width * settings.positive("n_shared_experts", int)
            shared = DenseMLP(hidden_width=shared_width, activation=activation, module="mlp.shared_experts")
        return cls(router=Router.read(settings, mixture), hidden_width=width, activation=activation, shared=shared)

    def apply(self, build: NodeBuilder, layer: str, x: Node) -> Node:
        name = f"{layer}.mlp.experts"
        routing = self.router.apply(build, f"{layer}.mlp.gate", x)
        gate, up = self._read_gate_and_up(build, name, x.width)
        down = self._read(build, name, "down_proj", x.width, self.hidden_width)
        routed = ops.Experts(
            name=name,
            x=x,
            routing=routing,
            active=self.router.active,
            gate=tuple(map(build.quantised, gate)),
            up=tuple(map(build.quantised, up)),
            down=tuple(map(build.quantised, down)),
            activation=self.activation,
        )
        if self.shared is None:
            return routed
        return ops.Add(name=f"{layer}.mlp", left=routed, right=self.shared.apply(build, layer, x))

    def describe(self) -> dict[str, Any]:
        return {
            "experts": self.router.experts,
            "active_experts": self.router.active,
            "shared_experts": self.shared and max(1, self.shared.hidden_width // self.hidden_width),
            "expert_width": self.hidden_width,
        }

    def _read_gate_and_up(self, build: NodeBuilder, name: str, columns: int) -> tuple[Matrices, Matrices]:
        rows = self.hidden_width
        if f"{name}.gate_up_proj" not in build.tensors:
            gate, up = (self._read(build, name, part, rows, columns) for part in ("gate_proj", "up_proj"))
        else:
            fused = self._read(build, name, "gate_up_proj", 2 * rows, columns)
            gate, up = zip(*(split_outputs(matrix, [rows, rows]) for matrix in fused), strict=True)
        return gate, up

    def _read(self, build: NodeBuilder, name: str, part: str, rows: int, columns: int) -> Matrices:
        """Read one projection of every expert, from a tensor for each expert or from one that stacks them all."""
        tensors = build.tensors
        one_by_one = [f"{name}.{expert}.{part}.weight" for expert in range(self.router.experts)]
        if f"{name}.{part}" not in tensors and any(each in tensors for each in one_by_one):
            return tensors.take_alike(one_by_one, rows, columns)
        return unstack(tensors.take(f"{name}.{part}", self.router.experts, rows, columns))


def _read_groups(settings: Settings, experts: int) -> tuple[int, int]:
    """The number of groups that the experts form, and how many of them a token may choose from."""
    if settings.get("n_group", int) in (None, 0, 1):
        return 1, 1
    groups = settings.positive("n_group", int)
    if experts % groups or experts < 2 * groups:
        raise settings.wrong("n_group", f"a number that divides the {experts} experts into groups of at least two")
    if (active_groups := settings.positive("topk_group", int, 1)) > groups:
        raise settings.wrong("topk_group", f"at most the {groups} groups")
    return groups, active_groups
