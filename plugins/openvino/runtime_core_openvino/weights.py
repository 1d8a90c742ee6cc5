"""Products with weights, in the patterns that OpenVINO runs without expanding the weights."""

import ctypes
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from runtime_core.backend import map_memory
from runtime_core.graph import Weight
from runtime_core_openvino.vendor import op, ov

_FLOAT_ELEMENTS = {"F32": ov.Type.f32, "F16": ov.Type.f16, "BF16": ov.Type.bf16}


class Products:
    """Its constants share memory with its arrays and with the model's file, so it must outlive the compiled model."""

    def __init__(self, workers: Executor) -> None:
        self._workers = workers
        self._arrays: list[NDArray[Any]] = []
        self.nbytes = 0

    def multiply(self, x: Any, weights: Sequence[Weight]) -> Any:
        """`x @ W.T`, where W is the weights one below the other. They have one type, and are quantised if several."""
        if weights[0].type.name in _FLOAT_ELEMENTS:
            return _matmul(x, self._float_matrix(*weights))
        return self._multiply_quantised(x, weights)

    def _float_matrix(self, weight: Weight) -> Any:
        stored = weight.stored()
        self._arrays.append(stored)
        self.nbytes += stored.nbytes
        # OpenVINO shares only writable arrays, though it never writes to a constant.
        writable = np.ctypeslib.as_array((ctypes.c_uint8 * stored.nbytes).from_address(stored.ctypes.data))
        matrix = op.convert(_shared(writable, weight.shape, _FLOAT_ELEMENTS[weight.type.name]), "f32")
        matrix.get_rt_info()["decompression_0"] = ""  # or the conversion would be folded into a float32 copy
        return matrix

    def _multiply_quantised(self, x: Any, weights: Sequence[Weight]) -> Any:
        kind, columns = weights[0].type, weights[0].columns
        rows, groups = sum(weight.rows for weight in weights), columns // kind.group_size
        nibbles, middle = kind.bits <= 4, 2 ** (kind.bits - 1)
        codes = self._empty((rows, groups, kind.group_size // 2 if nibbles else kind.group_size), np.uint8)
        scales = self._empty((rows, groups, 1), np.float32)
        offsets = self._empty((rows, groups, 1), np.float32) if kind.has_offsets else None

        def convert(weight: Weight, source: slice, target: slice) -> None:
            unpacked = weight.unpack(source)
            pairs = unpacked.codes.view(np.uint16)
            codes[target] = pairs | pairs >> 4 if nibbles else unpacked.codes
            scales[target] = unpacked.scales
            if offsets is not None:
                with np.errstate(invalid="ignore"):  # damaged scales are reported as non-finite logits
                    offsets[target] = unpacked.offsets + (middle - unpacked.zero) * unpacked.scales

        self._in_parallel(convert, weights)
        matrix = op.convert(
            _shared(codes, (rows, groups, kind.group_size), ov.Type.u4 if nibbles else ov.Type.u8), "f32"
        )
        matrix = op.subtract(matrix, op.convert(op.constant(np.full((1, 1, 1), middle, np.uint8)), "f32"))
        matrix = op.multiply(matrix, _shared(scales, scales.shape, ov.Type.f32))
        product = _matmul(x, op.reshape(matrix, [rows, columns], False))
        if offsets is None:
            return product
        # The integer kernels take only whole zero points, so a group's offset multiplies the sum of its inputs.
        sums = op.reduce_sum(op.reshape(x, [-1, 1, groups, kind.group_size], False), [3], False)
        return op.add(product, _matmul(sums, _shared(offsets, (rows, groups), ov.Type.f32)))

    def _in_parallel(self, convert: Callable[[Weight, slice, slice], None], weights: Sequence[Weight]) -> None:
        start = 0
        for weight in weights:
            jobs = [
                self._workers.submit(convert, weight, rows, slice(start + rows.start, start + rows.stop))
                for rows in weight.chunks()
            ]
            for job in jobs:
                job.result()
            weight.release_pages()
            start += weight.rows

    def _empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, map_memory(math.prod(shape) * np.dtype(dtype).itemsize))
        self._arrays.append(array)
        self.nbytes += array.nbytes
        return array


def _shared(array: NDArray[Any], shape: Sequence[int], element: Any) -> Any:
    return ov.op.Constant(ov.Tensor(array, list(shape), element), shared_memory=True)


def _matmul(x: Any, matrix: Any) -> Any:
    return op.matmul(x, matrix, transpose_a=False, transpose_b=True)
