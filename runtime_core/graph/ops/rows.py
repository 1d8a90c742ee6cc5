"""The operations on whole rows: products, norms, and those that join, move or choose values."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.derived import float_weight, selection
from runtime_core.graph.ops.elementwise import Add, AddColumns, Multiply
from runtime_core.graph.ops.node import Node
from runtime_core.graph.weight import Weight


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Linear(Node):
    """`x @ weight.T + bias`."""

    x: Node
    weight: Weight
    bias: Weight | None = None

    @cached_property
    def width(self) -> int:
        return self.weight.rows


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LoRA(Node):
    """`base + (x @ down.T * scales) @ up.T`, where `base` is usually a `Linear` of `x`.

    The ranks of all adapters lie side by side, and `scales` has a column for each rank. It is zero but for the adapters
    that a row uses, so a kernel can skip the others. The matrices are float32.
    """

    base: Node
    x: Node
    scales: Node
    down: Weight  # [ranks, inputs]
    up: Weight  # [outputs, ranks]

    def decompose(self) -> Node:
        name = self.name
        shrunk = Linear(name=f"{name}.down", x=self.x, weight=self.down)
        scaled = Multiply(name=f"{name}.scaled", left=shrunk, right=self.scales)
        return Add(name=name, left=self.base, right=Linear(name=f"{name}.up", x=scaled, weight=self.up))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RMSNorm(Node):
    """Normalises each run of `gain.columns` values: the whole row, or each head."""

    x: Node
    gain: Weight
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LayerNorm(Node):
    """Subtracts each row's mean, divides by its standard deviation, and applies the gain and the bias."""

    x: Node
    gain: Weight
    bias: Weight
    epsilon: float

    def decompose(self) -> Node:
        name = self.name
        averaging = float_weight(f"{name}.averaging", np.full((1, self.width), -1 / self.width, np.float32))
        mean = Linear(name=f"{name}.mean", x=self.x, weight=averaging)
        means = GatherColumns(name=f"{name}.means", x=mean, columns=np.zeros(self.width, np.int32))
        centred = Add(name=f"{name}.centred", left=self.x, right=means)
        normed = RMSNorm(name=f"{name}.normed", x=centred, gain=self.gain, epsilon=self.epsilon)
        return AddColumns(name=name, x=normed, terms=self.bias.to_float()[0])


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Concat(Node):
    """Joins two rows into one."""

    left: Node
    right: Node

    @cached_property
    def width(self) -> int:
        return self.left.width + self.right.width


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GatherColumns(Node):
    """Value i of each row is value `columns[i]` of that row in `x`. Columns may be repeated or left out."""

    x: Node
    columns: NDArray[np.int32] = field(repr=False)

    @cached_property
    def width(self) -> int:
        return len(self.columns)

    def decompose(self) -> Node:
        return Linear(name=self.name, x=self.x, weight=selection(self.columns.astype(np.int32).tobytes(), self.x.width))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PreviousRow(Node):
    """Shifts the step's rows down by one, across sequences, and puts zeros first. `x` must have every token's row."""

    x: Node


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SelectRows(Node):
    """Keeps the rows named by `Step.rows`, which may be none."""

    x: Node

    @cached_property
    def selected(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Argmax(Node):
    """Int32 [rows]: the first index of each row's maximum, or -1 if the row holds a NaN or an infinity."""

    x: Node

    @cached_property
    def width(self) -> int:
        return 1
