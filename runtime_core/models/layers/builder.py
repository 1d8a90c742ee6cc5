"""Makes the nodes that every kind of layer needs, projections and norms, from a checkpoint's tensors."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Converted, Node, Weight, WeightType, ops
from runtime_core.graph.derived import float_weight
from runtime_core.graph.rounded import RoundedToBF16
from runtime_core.models.family import Family
from runtime_core.models.tensors import Tensors, reorder_outputs, split_outputs, with_values


class LinearWeights(NamedTuple):
    weight: Weight
    bias: Weight | None = None

    def reordered(self, order: NDArray[np.intp]) -> "LinearWeights":
        """The same projection, whose output i is this one's output `order[i]`."""
        return LinearWeights(reorder_outputs(self.weight, order), self.bias and reorder_outputs(self.bias, order))


class NodeBuilder:
    """A node is named after its module in transformers, such as "model.norm", and takes that module's tensors."""

    def __init__(self, tensors: Tensors, family: Family, *, epsilon: float, quantize: WeightType | None) -> None:
        self.tensors = tensors
        self.family = family
        self.epsilon = epsilon
        self._quantize = quantize
        self.cuts: list[Node] = []  # the nodes so far after which the graph may be split across devices
        self.caches: dict[int | None, ops.KVWrite] = {}  # the latest of each window, which later layers may share
        self.rope_frequencies = cache(lambda rope: rope.frequencies(tensors))  # so that layers share one array

    def linear(self, name: str, x: Node, width: int) -> Node:
        """Project `x` to `width` with the module's weight, and its bias if it has one."""
        return self.product(name, x, self.read_linear(name, x, width))

    def product(self, name: str, x: Node, weights: LinearWeights) -> Node:
        """Project `x` with weights that have already been read."""
        return ops.Linear(name=name, x=x, weight=self.quantised(weights.weight), bias=weights.bias)

    def quantised(self, weight: Weight) -> Weight:
        """The matrix in the type that the user asked for with `quantize`, if any."""
        return quantised(weight, self._quantize)

    def scale(self, name: str, x: Node, factor: float) -> Node:
        return x if factor == 1 else ops.Scale(name=name, x=x, factor=factor)

    def read_linear(self, name: str, x: Node, width: int, *, needs_bias: bool = False) -> LinearWeights:
        weight = self.tensors.take(f"{name}.weight", width, x.width)
        read_bias = self.tensors.take if needs_bias else self.tensors.find
        return LinearWeights(weight, read_bias(f"{name}.bias", width))

    def read_projections(
        self, name: str, x: Node, widths: Mapping[str, int], *, fused: str | None, needs_bias: bool = False
    ) -> list[LinearWeights]:
        """Read a projection of `x` for each module in `widths`, or cut them all from the one module `fused`."""
        if not fused:
            return [self.read_linear(f"{name}.{part}", x, n, needs_bias=needs_bias) for part, n in widths.items()]
        sizes = list(widths.values())
        weight, bias = self.read_linear(f"{name}.{fused}", x, sum(sizes), needs_bias=needs_bias)
        biases = split_outputs(bias, sizes) if bias else [None] * len(sizes)
        return list(map(LinearWeights, split_outputs(weight, sizes), biases))

    def decay_rates(self, name: str, heads: int) -> Weight:
        """The negative rate at which each head of a recurrent module forgets."""
        rates = self.tensors.vector(f"{name}.A_log", heads)
        return with_values(rates, -np.exp(rates.to_float())) if self.family.stores_log_rates else rates

    def convolution(self, name: str, x: Node, taps: int) -> Node:
        """Convolve each column of `x` over time, with the module's weight."""
        stored = self.tensors.peek(f"{name}.weight")
        shape = (x.width, taps) if stored and len(stored.shape) == 2 else (x.width, 1, taps)  # GGUF drops the 1
        weight = self.tensors.take(f"{name}.weight", *shape)
        return ops.CausalConv(name=name, x=x, taps=with_values(weight, weight.to_float().T, (taps, x.width)))

    def norm(self, name: str, x: Node, size: int | None = None, order: NDArray[np.intp] | None = None) -> ops.RMSNorm:
        """Normalise each run of `size` values, by default whole rows. Give `order` if the values were reordered."""
        gain = self.tensors.take(f"{name}.weight", size or x.width)
        if self.family.gain_offset:
            gain = with_values(gain, gain.to_float() + np.float32(self.family.gain_offset))
        if order is not None:
            gain = reorder_outputs(gain, order[: gain.columns])
        return ops.RMSNorm(name=name, x=x, gain=gain, epsilon=self.epsilon)

    def layer_norm(self, name: str, x: Node, epsilon: float | None = None) -> Node:
        gain, bias = (self.tensors.take(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return ops.LayerNorm(name=name, x=x, gain=gain, bias=bias, epsilon=epsilon or self.epsilon)

    def norm_without_gain(self, name: str, x: Node, size: int) -> Node:
        return ops.RMSNorm(name=name, x=x, gain=float_weight(name, np.ones(size, np.float32)), epsilon=self.epsilon)


def quantised(weight: Weight, kind: WeightType | None) -> Weight:
    """The weight in the type `kind`, unless it is quantised already or its rows do not divide into blocks."""
    if kind is None or kind is weight.type or weight.type.bits or weight.columns % kind.block_size:
        return weight
    return (Converted if kind.bits else RoundedToBF16).of(weight, kind)
