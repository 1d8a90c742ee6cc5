"""The operations that take each value by itself."""

from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from runtime_core.graph.ops.node import Node
from runtime_core.graph.ops.sources import RowsByPosition, host_rows


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Sigmoid(Node):
    """`1 / (1 + exp(-x))`."""

    x: Node

    def decompose(self) -> Node:
        quarter = Scale(name=f"{self.name}.quarter", x=self.x, factor=0.25)
        centred = Softcap(name=f"{self.name}.centred", x=quarter, cap=0.5)  # tanh(x / 2) / 2
        half = host_rows(self.x, "halves", lambda positions: np.full(1, 0.5, np.float32))
        return Add(name=self.name, left=centred, right=half)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SiLU(Node):
    """`x * sigmoid(x)`."""

    x: Node


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GELU(Node):
    """GELU in its tanh approximation."""

    x: Node


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ErfGELU(Node):
    """GELU in its exact form: x times the normal distribution function of x."""

    x: Node

    def decompose(self) -> Node:
        """The distribution's logit is fitted by an odd polynomial, which makes the result wrong by less than 5e-5."""
        name = self.name
        bounded = Clamp(name=f"{name}.bounded", x=self.x, low=-6, high=6)
        square = Multiply(name=f"{name}.square", left=bounded, right=bounded)
        inner = _plus(f"{name}.inner", Scale(name=f"{name}.fifth", x=square, factor=-0.0007177349), 0.07410207)
        outer = _plus(f"{name}.outer", Multiply(name=f"{name}.third", left=inner, right=square), 1.594916)
        logit = Multiply(name=f"{name}.logit", left=outer, right=bounded)
        return Multiply(name=name, left=self.x, right=Sigmoid(name=f"{name}.share", x=logit))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ReLU(Node):
    """`max(x, 0)`. A NaN stays one."""

    x: Node

    def decompose(self) -> Node:
        """A sigmoid this steep is wrong by less than 2e-5, and its factor still fits 16 bits."""
        steep = Scale(name=f"{self.name}.steep", x=self.x, factor=2.0**14)
        return Multiply(name=self.name, left=self.x, right=Sigmoid(name=f"{self.name}.step", x=steep))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Clamp(Node):
    """`min(max(x, low), high)`. A NaN stays one."""

    x: Node
    low: float
    high: float

    def decompose(self) -> Node:
        def excess(end: str, sign: int, bound: float) -> Node:
            """How far x lies beyond a bound."""
            name = f"{self.name}.{end}"
            outward = self.x if sign > 0 else Scale(name=f"{name}.negated", x=self.x, factor=-1)
            return ReLU(name=name, x=_plus(f"{name}.shifted", outward, -sign * bound))

        above = Scale(name=f"{self.name}.lowering", x=excess("above", 1, self.high), factor=-1)
        capped = Add(name=f"{self.name}.capped", left=self.x, right=above)
        return Add(name=self.name, left=capped, right=excess("below", -1, self.low))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Add(Node):
    """`left + right`."""

    left: Node
    right: Node


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Multiply(Node):
    """`left * right`, value by value."""

    left: Node
    right: Node


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class AddColumns(Node):
    """Adds `terms[i]` to value i of every row."""

    x: Node
    terms: NDArray[np.float32] = field(repr=False)

    def decompose(self) -> Node:
        label = f"column_terms.{xxhash.xxh3_128_hexdigest(self.terms.tobytes())}"
        return Add(name=self.name, left=self.x, right=host_rows(self.x, label, lambda positions: self.terms))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Scale(Node):
    """`x * factor`."""

    x: Node
    factor: float

    def decompose(self) -> Node:
        return ScaleColumns(name=self.name, x=self.x, factors=np.full(self.width, self.factor, np.float32))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ScaleColumns(Node):
    """Multiplies value i of every row by `factors[i]`."""

    x: Node
    factors: NDArray[np.float32] = field(repr=False)

    def decompose(self) -> Node:
        label = f"column_factors.{xxhash.xxh3_128_hexdigest(self.factors.tobytes())}"
        return _times_host_rows(self.name, self.x, label, lambda positions: self.factors)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ScaleByPosition(Node):
    """Multiplies each token's row by `1 + beta * ln(1 + floor(position / interval))`."""

    x: Node
    beta: float
    interval: int

    def decompose(self) -> Node:
        return _times_host_rows(self.name, self.x, f"position_factors.{self.beta}.{self.interval}", self.factors)

    def factors(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """The factor of each position, as [positions, 1]."""
        return (1 + self.beta * np.log1p(positions // self.interval)).astype(np.float32)[:, None]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Softcap(Node):
    """`cap * tanh(x / cap)`."""

    x: Node
    cap: float


def _plus(name: str, x: Node, term: float) -> Node:
    return AddColumns(name=name, x=x, terms=np.full(x.width, term, np.float32))


def _times_host_rows(name: str, x: Node, label: str, factors: RowsByPosition) -> Node:
    return Multiply(name=name, left=x, right=host_rows(x, label, factors))
