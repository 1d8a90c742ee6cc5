"""The operations. Each node yields a float32 matrix of [rows, width], with a row for each token of the step.

The NumPy backend defines what each computes. New behaviour gets a new class, never a new field: an older plugin would
ignore the field and return wrong numbers, but it refuses a class that it does not know. A new class should implement
`decompose`, so that those plugins can still run it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from runtime_core.graph.nesting import walk
from runtime_core.graph.weight import Weight

RowsByPosition = Callable[[NDArray[np.int32]], NDArray[np.float32]]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Node:
    """One operation in a graph. Its inputs are the fields that are nodes, and its name is unique in the graph."""

    name: str

    def __post_init__(self) -> None:
        _ = self.width, self.selected  # cached now, while the inputs' are known, so that asking later never recurses

    def __repr__(self) -> str:
        types = "".join(f", {weight.type.name}" for weight in self.weights)
        return f"{self.name} ({type(self).__name__}{types})"

    @property
    def inputs(self) -> tuple["Node", ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Node))

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Every weight that the node holds, in the order of its fields, even inside collections and other objects."""
        return tuple(value for value, _ in walk(vars(self).values(), stop_at=Node) if isinstance(value, Weight))

    def decompose(self) -> "Node | None":
        """Compute the same value from the same inputs with simpler nodes, for a device that lacks this operation.

        Returns the last of those nodes, which takes this node's name, or None if there is no simpler form.
        """
        return None

    def with_inputs(self, replacements: Mapping["Node", "Node"]) -> "Node":
        """This node with some of its inputs replaced. If none of them is, the node itself is returned."""
        inputs = {name: x for name, x in vars(self).items() if isinstance(x, Node)}
        changed: dict[str, Any] = {name: replacements[x] for name, x in inputs.items() if replacements.get(x, x) != x}
        return replace(self, **changed) if changed else self

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def selected(self) -> bool:
        """Whether the value has a row only for the tokens that `SelectRows` kept."""
        return isinstance(self, SelectRows) or any(source.selected for source in self.inputs)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Embed(Node):
    """The table's row for each token."""

    table: Weight

    @cached_property
    def width(self) -> int:
        return self.table.columns


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Input(Node):
    """`Step.inputs[name]`: rows that were computed elsewhere, such as on the device that has the earlier layers.

    If `from_positions` is set, the core computes the rows on the host. That makes no difference to a backend. Such
    inputs are shared by name, so two with one name must have the same rows.
    """

    columns: int
    only_selected_rows: bool = False
    from_positions: RowsByPosition | None = field(default=None, metadata={"digest": False})

    @cached_property
    def width(self) -> int:
        return self.columns

    @cached_property
    def selected(self) -> bool:
        return self.only_selected_rows


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Opaque(Node):
    """A whole model, from the step's tokens to its selected rows' logits. A plugin's `read_model` gives a subclass."""

    backend: str  # the name of the only backend that runs it
    vocab_size: int
    kv_width: int  # the numbers in one token's keys, over all layers

    @cached_property
    def width(self) -> int:
        return self.vocab_size

    @cached_property
    def selected(self) -> bool:
        return True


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
class RMSNorm(Node):
    """Normalises each run of `gain.columns` values: the whole row, or each head."""

    x: Node
    gain: Weight
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RoPE(Node):
    """Rotates value i of each head with value i + head size / 2, by position times `frequencies[i]`."""

    x: Node
    frequencies: NDArray[np.float32] = field(repr=False)

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class KVWrite(Node):
    """Stores each token's keys and values in this node's own paged cache. Only `Attention` takes it as an input."""

    keys: Node
    values: Node
    head_size: int

    @property
    def heads(self) -> int:
        return self.width // self.head_size


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Attention(Node):
    """Attends to the sequence's cache. Consecutive query heads share a KV head."""

    queries: Node
    cache: KVWrite
    scale: float
    causal: bool = True  # if not, a token also sees the later tokens of its step
    window: int | None = None  # a token sees only the positions less than this far away

    @property
    def heads(self) -> int:
        return self.width // self.cache.head_size

    def __repr__(self) -> str:
        """Name the variant too, since it is the usual reason for a device to refuse attention."""
        window = f", with a sliding window of {self.window}" if self.window else ""
        return super().__repr__() + window + ("" if self.causal else ", not causal")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Recurrent(Node):
    """The base of the operations that carry a state from token to token. `Step.recurrence` says where it is kept."""

    def state_floats(self, tentative: int) -> int:
        """The size of a sequence's state, with room for what must be kept of this many tentative tokens."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class CausalConv(Recurrent):
    """Convolves each column over time. The last tap is for the token itself, and earlier rows start as zeros."""

    x: Node
    taps: Weight  # float32 [taps, columns]

    def state_floats(self, tentative: int) -> int:
        return (self.taps.rows - 1 + tentative) * self.width


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GatedDelta(Recurrent):
    """The gated delta rule of Gated DeltaNet. Each value head has a state S of [key_size, value_size], zero at first.

    Each head of q and k is divided by `sqrt(sum of squares + 1e-6)`, and q by `sqrt(key_size)` too. For each token:

        S = exp(rate * softplus(a + bias)) * S
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S
    """

    qkv: Node  # the heads of q, then those of k, then those of v
    a: Node  # a column for each value head, as have the next three
    b: Node
    rate: Weight  # negative
    bias: Weight
    key_heads: int
    key_size: int
    tiled: bool  # whether value heads take the key heads in turn, as in GGUF files, or neighbours share one

    @cached_property
    def width(self) -> int:
        return self.qkv.width - 2 * self.key_heads * self.key_size

    @property
    def value_heads(self) -> int:
        return self.a.width

    @property
    def value_size(self) -> int:
        return self.width // self.value_heads

    @property
    def key_head_of(self) -> NDArray[np.intp]:
        """The key head of each value head."""
        heads = np.arange(self.value_heads)
        return heads % self.key_heads if self.tiled else heads // (self.value_heads // self.key_heads)

    def state_floats(self, tentative: int) -> int:
        token = self.key_heads * self.key_size + self.width + 2 * self.value_heads  # its k, v, a and b
        return self.key_size * self.width + tentative * token


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Sigmoid(Node):
    """`1 / (1 + exp(-x))`."""

    x: Node

    def decompose(self) -> Node:
        quarter = Scale(name=f"{self.name}.quarter", x=self.x, factor=0.25)
        centred = Softcap(name=f"{self.name}.centred", x=quarter, cap=0.5)  # tanh(x / 2) / 2
        half = _host_rows(self.x, "halves", lambda positions: np.full(1, 0.5, np.float32))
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


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Concat(Node):
    """Joins two rows into one."""

    left: Node
    right: Node

    @cached_property
    def width(self) -> int:
        return self.left.width + self.right.width


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PreviousRow(Node):
    """Shifts the step's rows down by one, across sequences, and puts zeros first. `x` must have every token's row."""

    x: Node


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
class Experts(Node):
    """The sum over the chosen experts e of `routing[e] * down[e](activation(gate[e](x)) * up[e](x))`.

    A row's chosen experts are its first `active` whose routing is not zero. The others must not be computed, which is
    why there is no decomposition. The matrices of one field all have the same type and shape.
    """

    x: Node
    routing: Node  # a column for each expert
    active: int
    gate: tuple[Weight, ...]
    up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    activation: Literal["silu", "gelu"]  # as the operations SiLU and GELU compute it

    @property
    def hidden_width(self) -> int:
        return self.up[0].rows

    def __repr__(self) -> str:
        types = dict.fromkeys(matrices[0].type.name for matrices in (self.gate, self.up, self.down))
        return f"{self.name} ({', '.join([type(self).__name__, *types])})"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SelectRows(Node):
    """Keeps the rows named by `Step.rows`, which may be none."""

    x: Node


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Argmax(Node):
    """Int32 [rows]: the first index of each row's maximum, or -1 if the row holds a NaN or an infinity."""

    x: Node

    @cached_property
    def width(self) -> int:
        return 1


def _times_host_rows(name: str, x: Node, label: str, factors: RowsByPosition) -> Node:
    return Multiply(name=name, left=x, right=_host_rows(x, label, factors))


def _host_rows(like: Node, label: str, values: RowsByPosition) -> Node:
    """Rows of a node's shape, which the host computes from the positions. `label` must identify the values."""
    width = like.width

    def rows(positions: NDArray[np.int32]) -> NDArray[np.float32]:
        filled = np.empty((len(positions), width), np.float32)
        filled[:] = values(positions)
        return filled

    name = f"{label}.{width}.{'selected' if like.selected else 'all'}"
    return Input(name=name, columns=width, only_selected_rows=like.selected, from_positions=rows)
