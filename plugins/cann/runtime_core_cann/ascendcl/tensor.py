"""A typed view of device memory, whose address is looked up only at launch."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core_cann.ascendcl.prototypes import Constant


class DType(NamedTuple):
    """An element type, with its ACL code and its size."""

    name: str
    code: int
    bits: int
    on_host: Any  # the NumPy type that holds its bits

    def encode(self, values: NDArray[Any]) -> NDArray[Any]:
        """Convert values to this type's bits, in a contiguous array. Floats round to the nearest, with ties to even."""
        if self is BF16:  # NumPy has no such type
            bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
        with np.errstate(over="ignore"):  # the engine refuses non-finite logits
            return np.ascontiguousarray(values, self.on_host)


F32 = DType("F32", Constant.ACL_FLOAT, 32, np.float32)
F16 = DType("F16", Constant.ACL_FLOAT16, 16, np.float16)
BF16 = DType("BF16", Constant.ACL_BF16, 16, np.uint16)
INT32 = DType("INT32", Constant.ACL_INT32, 32, np.int32)
INT64 = DType("INT64", Constant.ACL_INT64, 64, np.int64)
INT8 = DType("INT8", Constant.ACL_INT8, 8, np.int8)
INT4 = DType("INT4", Constant.ACL_INT4, 4, np.uint8)
BOOL = DType("BOOL", Constant.ACL_BOOL, 8, np.bool_)


@dataclass(frozen=True, slots=True)
class Tensor:
    """A strided view of the memory that `memory` names. The strides and the offset count elements."""

    memory: Hashable
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, memory: Hashable, dtype: DType, *shape: int, offset: int = 0) -> "Tensor":
        return cls(memory, dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8

    @property
    def is_dense(self) -> bool:
        return self.strides == self.dense(None, self.dtype, *self.shape).strides

    @property
    def transposed(self) -> "Tensor":
        """The view whose last two axes are swapped."""
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return Tensor(self.memory, self.dtype, shape, strides, self.offset)

    def reshape(self, *shape: int) -> "Tensor":
        """View a dense tensor in another shape. One size may be -1."""
        rest = math.prod(self.shape) // abs(math.prod(shape))
        return self.dense(self.memory, self.dtype, *(rest if size < 0 else size for size in shape), offset=self.offset)

    def narrow(self, axis: int, start: int, size: int) -> "Tensor":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return Tensor(self.memory, self.dtype, shape, self.strides, self.offset + start * self.strides[axis])


@dataclass(frozen=True, slots=True)
class Scalar:
    """An aclScalar in float32. A bare float is passed as a C double."""

    value: float
