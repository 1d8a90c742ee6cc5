"""Routers, and the experts that they choose."""

from dataclasses import dataclass
from typing import Literal

from runtime_core.graph.ops.node import Node
from runtime_core.graph.weight import Weight


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SoftmaxRouter(Node):
    """Gives the `active` experts with the largest logits their softmax probabilities, and every other expert zero.

    In both routers a tie goes to the lower index, and a logit that is not finite makes its whole row NaN.
    """

    logits: Node
    active: int
    renormalise: bool  # whether the chosen experts' weights are divided by their sum


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SigmoidRouter(Node):
    """Gives the `active` experts with the best scores, `sigmoid(logits) + bias`, their sigmoid, and the others zero.

    The experts form `groups` equal runs. Only the `active_groups` whose two best scores sum highest may be chosen from.
    """

    logits: Node
    bias: Weight
    active: int
    renormalise: bool  # whether the chosen experts' weights are divided by their sum plus 1e-20
    groups: int = 1
    active_groups: int = 1


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BaseExperts(Node):
    """The base of the operations that sum `routing[e]` times the result of expert e, over the chosen experts.

    A row's chosen experts are its first `active` whose routing is not zero. The others must not be computed, which is
    why there is no decomposition. The matrices of one field all have the same type and shape.
    """

    x: Node
    routing: Node  # a column for each expert
    active: int
    up: tuple[Weight, ...]
    down: tuple[Weight, ...]

    @property
    def hidden_width(self) -> int:
        return self.up[0].rows

    @property
    def projections(self) -> tuple[tuple[Weight, ...], ...]:
        """Each field that has a matrix for every expert, in the order in which they are applied."""
        return self.up, self.down

    def __repr__(self) -> str:
        types = dict.fromkeys(matrices[0].type.name for matrices in self.projections)
        return f"{self.name} ({', '.join([type(self).__name__, *types])})"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Experts(BaseExperts):
    """Each expert is `down(activation(gate(x)) * up(x))`."""

    gate: tuple[Weight, ...]
    activation: Literal["silu", "gelu"]  # as the operations SiLU and GELU compute it

    @property
    def projections(self) -> tuple[tuple[Weight, ...], ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ClampedExperts(BaseExperts):
    """The experts of gpt-oss, whose three projections have biases. Each is:

    g = min(gate(x), limit)
    u = min(max(up(x), -limit), limit)
    result = down((u + 1) * g * sigmoid(steepness * g))
    """

    gate: tuple[Weight, ...]
    gate_bias: Weight  # float32, with a row for each expert, as have the next two
    up_bias: Weight
    down_bias: Weight
    limit: float
    steepness: float

    @property
    def projections(self) -> tuple[tuple[Weight, ...], ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SquaredReLUExperts(BaseExperts):
    """Each expert is `down(max(up(x), 0) ** 2)`, with no gate."""
