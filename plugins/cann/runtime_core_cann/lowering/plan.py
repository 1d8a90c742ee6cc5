"""A plan: the aclnn calls of a step in order, with a place in one scratch buffer for every intermediate value."""

from collections.abc import Callable, Container, Hashable
from typing import Any

import numpy as np

from runtime_core.backend import plan_scratch
from runtime_core.graph import Node
from runtime_core_cann.ascendcl.aclnn import Call
from runtime_core_cann.ascendcl.tensor import DType, Tensor
from runtime_core_cann.lowering.layout import Layout
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.weights import Weights
from runtime_core_cann.memory import ALIGNMENT, TAIL

Fill = Callable[[PaddedStep], Array]


class Plan:
    """Collects the calls for one layout while the graph is lowered, and then places their values in scratch.

    A tensor's `memory` is a weight's `Buffer`, the name of a KV buffer, or the number of a value in scratch. A feed is
    a value that the host computes and uploads for each step. `blocks` is the number of blocks in a full KV buffer and
    in a windowed one.
    """

    def __init__(self, weights: Weights, layout: Layout, blocks: tuple[int, int], windowed: Container[Node]) -> None:
        self.weights = weights
        self.half = weights.half
        self.layout = layout
        self.blocks = blocks
        self.windowed = windowed
        self.calls: list[Call] = []
        self.feeds: dict[Hashable, tuple[Tensor, Fill]] = {}
        self.outputs: dict[str, tuple[Tensor, ...]] = {}
        self.workspace_bytes = 0  # the largest workspace that an operator has asked for so far
        self._sizes: dict[Hashable, int] = {}
        self._casts: dict[tuple[Tensor, DType], Tensor] = {}

    def new(self, dtype: DType, *shape: int) -> Tensor:
        """Declare a new dense value in scratch."""
        tensor = Tensor.dense(len(self._sizes), dtype, *shape)
        self._sizes[tensor.memory] = tensor.nbytes
        return tensor

    def shape_of(self, node: Node) -> tuple[int, int]:
        return self.layout.rows if node.selected else self.layout.tokens, node.width

    def feed(self, key: Hashable, fill: Fill, dtype: DType, *shape: int) -> Tensor:
        """Declare a value that `fill` computes on the host for each step. Callers with the same key share it."""
        if key not in self.feeds:
            self.feeds[key] = self.new(dtype, *shape), fill
        return self.feeds[key][0]

    def call(self, operator: str, *arguments: Any) -> None:
        self.calls.append(Call(operator, arguments))

    def apply(self, operator: str, x: Tensor, *more: Any) -> Tensor:
        """Call an operator whose last argument is its result, and return that result. It has `x`'s type and shape."""
        result = self.new(x.dtype, *x.shape)
        self.call(operator, x, *more, result)
        return result

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        """Return `x` in another type. Each tensor is cast to each type only once."""
        if x.dtype is not dtype and (x, dtype) not in self._casts:
            self._casts[x, dtype] = self.new(dtype, *x.shape)
            self.call("Cast", x, dtype.code, self._casts[x, dtype])
        return self._casts.get((x, dtype), x)

    def place(self) -> None:
        """Finish the plan by giving each value its offset. The feeds come first, so that one copy uploads them all."""
        fed = [tensor for tensor, _ in self.feeds.values()]
        returned = [tensor for tensors in self.outputs.values() for tensor in tensors]
        steps = [fed, *(call.tensors for call in self.calls), returned]
        uses = [[tensor.memory for tensor in tensors if tensor.memory in self._sizes] for tensors in steps]
        self.offsets, self.scratch_bytes = plan_scratch(uses, lambda x: self._sizes[x] + TAIL, alignment=ALIGNMENT)
        self._fed_bytes = max((self.offsets[tensor.memory] + tensor.nbytes for tensor in fed), default=0)

    def pack_feeds(self, step: PaddedStep) -> Array:
        """Compute the step's feeds, and return the bytes to upload to the start of scratch."""
        packed = np.zeros(self._fed_bytes, np.uint8)
        for tensor, fill in self.feeds.values():
            start = self.offsets[tensor.memory]
            packed[start : start + tensor.nbytes] = tensor.dtype.encode(fill(step)).reshape(-1).view(np.uint8)
        return packed
