"""Launches aclnn operators.

An operator takes two calls. `...GetWorkspaceSize` returns an executor and the size of the temporary memory that it
needs, its workspace. The operator's own function then queues that executor on a stream.
"""

from collections.abc import Callable, Hashable
from ctypes import Array, byref, c_float, c_int64, c_uint64, c_void_p
from functools import lru_cache
from typing import Any, NamedTuple

from runtime_core_cann.ascendcl.prototypes import Constant
from runtime_core_cann.ascendcl.status import failure
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.ascendcl.tensor import F32, Scalar, Tensor

_DATA_ALIGNMENT = 32


class Call(NamedTuple):
    """An operator's name and arguments. A list among them becomes an aclTensorList, and a tuple an aclIntArray."""

    operator: str
    arguments: tuple[Any, ...]

    @property
    def tensors(self) -> list[Tensor]:
        flat = (each for value in self.arguments for each in (value if isinstance(value, list) else [value]))
        return [each for each in flat if isinstance(each, Tensor)]


class Launcher:
    """Queues calls on a stream, creating and destroying the descriptors of their arguments.

    `locate(tensor.memory)` must return a tensor's base address, and `workspace(nbytes)` the address of a workspace of
    at least that size.
    """

    def __init__(self, stream: Stream, locate: Callable[[Hashable], int], workspace: Callable[[int], int]) -> None:
        self._stream = stream
        self._locate = locate
        self._workspace = workspace
        self._binding = stream.binding
        self._functions = stream.binding.functions
        self._live_descriptors: list[tuple[str, int]] = []

    def launch(self, calls: list[Call]) -> None:
        self._stream.activate()
        for operator, arguments in calls:
            try:
                self._queue(f"aclnn{operator}", [self._describe(argument) for argument in arguments])
            finally:
                while self._live_descriptors:
                    kind, descriptor = self._live_descriptors.pop()
                    self._call(f"aclDestroy{kind}", descriptor)

    def _queue(self, operator: str, arguments: list[Any]) -> None:
        size = c_uint64()
        executor = c_void_p()
        self._call(f"{operator}GetWorkspaceSize", *arguments, byref(size), byref(executor))
        try:
            workspace = self._workspace(size.value) if size.value else None
        except BaseException:
            # An executor that is never launched must be made repeatable before it can be destroyed. A cached executor
            # refuses the first of these calls but takes the second, so neither status is checked.
            self._functions["aclSetAclOpExecutorRepeatable"](executor)
            self._functions["aclDestroyAclOpExecutor"](executor)
            raise
        self._call(operator, workspace, size, executor, self._stream.handle)

    def _describe(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._describe_tensor(argument)
        if isinstance(argument, Scalar):
            return self._create_descriptor("Scalar", byref(c_float(argument.value)), F32.code)
        if isinstance(argument, tuple):
            return self._create_descriptor("IntArray", _int64s(argument), len(argument))
        if isinstance(argument, list):
            count = len(argument)
            tensors = self._create_descriptor(
                "TensorList", (c_void_p * count)(*map(self._describe_tensor, argument)), count
            )
            del self._live_descriptors[-1 - count : -1]  # destroying the list destroys its tensors
            return tensors
        return argument

    def _describe_tensor(self, tensor: Tensor) -> int:
        """Create an aclTensor. Most of the offset is added to the address, since not every operator takes a view."""
        bits = tensor.dtype.bits
        rank = len(tensor.shape)
        offset = tensor.offset % (8 * _DATA_ALIGNMENT // bits)
        address = self._locate(tensor.memory) + (tensor.offset - offset) * bits // 8
        shape, strides, storage = _geometry(tensor.shape, tensor.strides, offset)
        layout = Constant.ACL_FORMAT_ND
        return self._create_descriptor(
            "Tensor", shape, rank, tensor.dtype.code, strides, offset, layout, storage, 1, address
        )

    def _create_descriptor(self, kind: str, *arguments: Any) -> int:
        descriptor: int | None = self._functions[f"aclCreate{kind}"](*arguments)
        if descriptor is None:
            raise failure(f"aclCreate{kind}", None, self._binding.text("aclGetRecentErrMsg"))
        self._live_descriptors.append((kind, descriptor))
        return descriptor

    def _call(self, function: str, *arguments: Any) -> None:
        self._binding.check(function, self._functions[function](*arguments))


@lru_cache(4096)
def _geometry(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> tuple["Array[c_int64]", ...]:
    """The shape, the strides and the one-dimensional storage shape, as the arrays that aclCreateTensor takes."""
    storage = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return _int64s(shape), _int64s(strides), _int64s((storage,))


def _int64s(values: tuple[int, ...]) -> "Array[c_int64]":
    return (c_int64 * len(values))(*values)
