"""The router of a mixture of experts."""

from dataclasses import dataclass

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Node, ops
from runtime_core.models.family import Mixture
from runtime_core.models.layers.builder import NodeBuilder

_MOST_EXPERTS = 1024
_COUNT_SETTINGS = ("num_local_experts", "num_experts", "n_routed_experts")  # transformers takes any of them


@dataclass(frozen=True, kw_only=True)
class Router:
    """Turns a token's row into a weight for each expert, which is zero for all but the `active` chosen ones."""

    experts: int
    active: int
    sigmoid: bool
    renormalise: bool
    biased: bool = False  # whether its logits have a bias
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
            biased=mixture.clamped,
            groups=groups,
            active_groups=active_groups,
            factor=settings.positive("routed_scaling_factor", float) if sigmoid and stated_factor else 1,
        )

    def apply(self, build: NodeBuilder, name: str, x: Node) -> Node:
        # The router is small, and rounding it would change which experts run, so `quantize` leaves it alone.
        weight = build.tensors.take(f"{name}.weight", self.experts, x.width)
        bias = build.tensors.take(f"{name}.bias", self.experts) if self.biased else None
        logits = ops.Linear(name=name, x=x, weight=weight, bias=bias)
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
