"""The operations that carry a state from token to token."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.ops.node import Node
from runtime_core.graph.weight import Weight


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
class Mamba2(Recurrent):
    """The state space of Mamba-2. Each head has a state S of [state_size, head_size], zero at first.

    Consecutive heads share a group's b and c. For each token and head:

        step = softplus(dt + bias)
        S = exp(rate * step) * S + outer(b, step * x)
        result = c @ S + skip * x
    """

    xbc: Node  # the heads of x, then the groups of b, then those of c
    dt: Node  # a column for each head, as have the next three
    rate: Weight  # negative
    bias: Weight
    skip: Weight
    groups: int
    state_size: int

    @cached_property
    def width(self) -> int:
        return self.xbc.width - 2 * self.groups * self.state_size

    @property
    def heads(self) -> int:
        return self.dt.width

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def state_floats(self, tentative: int) -> int:
        token = self.width + self.groups * self.state_size + self.heads  # its x, b and dt
        return self.state_size * self.width + tentative * token
