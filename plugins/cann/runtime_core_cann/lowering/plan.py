"""A plan: the aclnn calls of a step in order, with a place in one scratch buffer for every intermediate value."""

import math
from collections.abc import Callable, Container, Hashable
from typing import Any

import numpy as np

from runtime_core.backend import plan_scratch
from runtime_core.graph import Node
from runtime_core_cann.ascendcl.aclnn import Call
from runtime_core_cann.ascendcl.tensor import F32, INT64, DType, Scalar, Tensor
from runtime_core_cann.lowering.layout import Layout
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.target import Target
from runtime_core_cann.memory import ALIGNMENT, TAIL

Fill = Callable[[PaddedStep], Array]

KEEP_DTYPE = 0  # a product's cubeMathType: float32 is not to be rounded


class Plan:
    """Collects the calls for one layout while the graph is lowered, and then places their values in scratch.

    A tensor's `memory` is a `Resident`, the name of a buffer of KV or recurrent state, or the number of a value in
    scratch. A feed is a value that the host computes and uploads for each step.
    """

    def __init__(self, target: Target, layout: Layout, extent: int, windowed: Container[Node] = ()) -> None:
        self.target = target
        self.half = target.half
        self.layout = layout
        self.windowed = windowed
        self.calls: list[Call] = []
        self.feeds: dict[Hashable, tuple[Tensor, Fill]] = {}
        self.shared: dict[Hashable, tuple[Tensor, ...]] = {}  # values that several nodes need, and the first computes
        self.outputs: dict[str, tuple[Tensor, ...]] = {}
        self.workspace_bytes = 0  # the largest workspace that an operator has asked for so far
        self._extent = extent
        self._sizes: dict[Hashable, int] = {}
        self._casts: dict[tuple[Tensor, DType], Tensor] = {}

    def new(self, dtype: DType, *shape: int) -> Tensor:
        """Declare a new dense value in scratch."""
        tensor = Tensor.dense(len(self._sizes), dtype, *shape)
        self._sizes[tensor.memory] = tensor.nbytes
        return tensor

    def buffer(self, name: str, dtype: DType, *row: int) -> Tensor:
        """A buffer of KV or recurrent state, with as many rows as its `extent` has. Reach it only through indexes."""
        return Tensor.dense(name, dtype, 8 * self._extent // (math.prod(row) * dtype.bits), *row)

    def shape_of(self, node: Node) -> tuple[int, int]:
        return self.layout.rows if node.selected else self.layout.tokens, node.width

    def feed(self, key: Hashable, fill: Fill, dtype: DType, *shape: int) -> Tensor:
        """Declare a value that `fill` computes on the host for each step. Callers with the same key share it."""
        if key not in self.feeds:
            self.feeds[key] = self.new(dtype, *shape), fill
        return self.feeds[key][0]

    def fixed(self, values: Array, dtype: DType = F32) -> Tensor:
        """A feed that depends only on the layout."""
        return self.feed((dtype, values.dtype, values.shape, values.tobytes()), lambda _: values, dtype, *values.shape)

    def call(self, operator: str, *arguments: Any) -> None:
        self.calls.append(Call(operator, arguments))

    def apply(self, operator: str, x: Tensor, *more: Any) -> Tensor:
        """Call an operator whose last argument is its result, and return that result. It has `x`'s type and shape."""
        result = self.new(x.dtype, *x.shape)
        self.call(operator, x, *more, result)
        return result

    def broadcast(self, operator: str, left: Tensor, right: Tensor, *more: Any) -> Tensor:
        """Call an operator of two operands, which broadcast. Two different types give float32."""
        result = self.new(_promoted(left, right), *np.broadcast_shapes(left.shape, right.shape))
        self.call(operator, left, right, *more, result)
        return result

    def add(self, left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
        """`left + factor * right`."""
        return self.broadcast("Add", left, right, Scalar(factor))

    def mul(self, left: Tensor, right: Tensor) -> Tensor:
        return self.broadcast("Mul", left, right)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.apply("Muls", self.cast(x, F32), Scalar(factor))

    def clamp(self, x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
        return self.apply("Clamp", x, *(None if bound is None else Scalar(bound) for bound in (low, high)))

    def sum(self, x: Tensor, axis: int) -> Tensor:
        """Sum float32 values along an axis, which stays with a size of one."""
        result = self.new(F32, *x.narrow(axis, 0, 1).shape)
        self.call("ReduceSum", x, (axis,), True, F32.code, result)
        return result

    def sort(self, x: Tensor, *, descending: bool = False) -> tuple[Tensor, Tensor]:
        """Sort along the last axis, with ties in their order. Returns the values, and the index that each had."""
        values, indexes = self.new(x.dtype, *x.shape), self.new(INT64, *x.shape)
        self.call("Sort", x, True, len(x.shape) - 1, descending, values, indexes)
        return values, indexes

    def normalise(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        """RMSNorm of each run that is as long as the gain. The result has a row for each run."""
        runs = x.reshape(-1, gain.shape[-1])
        result = self.new(x.dtype, *runs.shape)
        self.call("RmsNorm", runs, gain.reshape(-1), epsilon, result, self.new(F32, runs.shape[0], 1))
        return result

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        result = self.new(table.dtype, rows.shape[0], *table.shape[1:])
        self.call("IndexSelect", table, 0, rows, result)
        return result

    def concat(self, parts: list[Tensor], axis: int, dtype: DType | None = None) -> Tensor:
        """Copy views into one dense value. Unless `dtype` is given, parts of different types give float32."""
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        joined = self.new(dtype or _promoted(*parts), *shape)
        start = 0
        for part in parts:
            self.call("InplaceCopy", joined.narrow(axis, start, part.shape[axis]), part)
            start += part.shape[axis]
        return joined

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        """Return `x` dense and in this type. Each tensor is cast to each type only once."""
        if x.dtype is dtype:
            return x if x.is_dense else self.concat([x], 0)
        if (x, dtype) not in self._casts:
            self._casts[x, dtype] = self.new(dtype, *x.shape)
            self.call("Cast", x, dtype.code, self._casts[x, dtype])
        return self._casts[x, dtype]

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


def _promoted(*tensors: Tensor) -> DType:
    return tensors[0].dtype if all(each.dtype is tensors[0].dtype for each in tensors) else F32
