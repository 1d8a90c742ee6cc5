"""Builds matrix products in the patterns that OpenVINO recognises and runs without dequantising whole weights."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from runtime_core.backend import map_memory, note_loaded
from runtime_core.graph import Groups, Node, Weight, WeightType, ops
from runtime_core_openvino.gather_matmul import gather_matmul
from runtime_core_openvino.vendor import op, ov

_FLOAT_ELEMENTS = {"F32": ov.Type.f32, "F16": ov.Type.f16, "BF16": ov.Type.bf16}
# From 2,048 columns on, OpenVINO's 4-bit kernel takes 1.5 times as long for 4 to 8 tokens. Wider matrices are therefore
# cut into bands of columns, whose products are added.
_WIDEST_NIBBLE_BAND = 1920


def device_bytes(node: Node) -> int:
    """The bytes of one copy of a node's matrices in OpenVINO."""
    match node:
        case ops.Linear(weight=weight):
            return _quantised_bytes(weight) if weight.type.bits else weight.nbytes
        case ops.BaseExperts():
            return sum(_quantised_bytes(w) if w.type.bits else 4 * w.rows * w.columns for w in node.weights)
        case ops.Opaque():
            return sum(weight.nbytes for weight in node.weights)
    return 0


def as_writable(stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A view of `stored` that claims to be writable. `stored` must outlive it.

    OpenVINO shares memory only with writable arrays, though it never writes to a constant.
    """
    return np.ctypeslib.as_array((ctypes.c_uint8 * stored.nbytes).from_address(stored.ctypes.data))


class Products:
    """Builds a model's matrix products, converting quantised weights on the `workers` threads.

    The constants share memory with this object's arrays and the model's file, so it must outlive the compiled model.
    """

    def __init__(self, workers: Executor, *, in_bands: bool, signed: bool) -> None:
        self._workers = workers
        self._in_bands = in_bands
        self._signed = signed
        self._arrays: list[NDArray[Any]] = []

    def multiply(self, x: Any, weights: Sequence[Weight]) -> Any:
        """Build `x @ W.T`, where W is the weights stacked by rows. Several weights must share one quantised type."""
        if weights[0].type.name in _FLOAT_ELEMENTS:
            return _matmul(x, self._float_matrix(*weights))
        return self._multiply_quantised(x, weights, (sum(weight.rows for weight in weights),), _matmul)

    def multiply_chosen(self, x: Any, indices: Any, *projections: Sequence[Weight]) -> Any:
        """Build `x[i] @ W[indices[i]].T` for each row i.

        A projection has a matrix for each expert, and W[e] stacks those of expert e by rows. All must share one type.
        """
        weights = [weight for expert in zip(*projections, strict=True) for weight in expert]
        count, rows = len(projections[0]), sum(matrices[0].rows for matrices in projections)
        # OpenVINO fails to compile a stack of one compressed matrix, so a single expert takes a plain product.
        stack = (count, rows) if count > 1 else (rows,)
        matmul = functools.partial(gather_matmul, indices=indices) if count > 1 else _matmul
        if weights[0].type.bits:
            return self._multiply_quantised(x, weights, stack, matmul)
        return matmul(x, self._float32_stack(weights, stack))

    def _float_matrix(self, weight: Weight) -> Any:
        stored = np.ascontiguousarray(weight.stored())
        self._arrays.append(stored)
        matrix = op.convert(
            _shared_constant(as_writable(stored), weight.shape, _FLOAT_ELEMENTS[weight.type.name]), "f32"
        )
        matrix.get_rt_info()["decompression_0"] = ""  # keeps OpenVINO from folding this into a float32 copy
        return matrix

    def _float32_stack(self, weights: Sequence[Weight], stack: tuple[int, ...]) -> Any:
        """`GatherMatmul` takes no 16-bit floats, and OpenVINO would keep one more copy if it widened them."""
        columns = weights[0].columns
        values = self._allocate((math.prod(stack), columns), np.float32)

        def convert(weight: Weight, source: slice, target: slice) -> None:
            values[target] = weight.to_float(source)

        self._in_parallel(convert, weights)
        return _shared_constant(values, (*stack, columns), ov.Type.f32)

    def _multiply_quantised(
        self, x: Any, weights: Sequence[Weight], stack: tuple[int, ...], matmul: Callable[[Any, Any], Any]
    ) -> Any:
        """`stack` is the shape that the weights' rows take together: (rows,), or (experts, rows of one expert)."""
        kind = weights[0].type
        rows = math.prod(stack)
        groups = weights[0].columns // kind.group_size
        middle = kind.zero or 2 ** (kind.bits - 1)
        spans = _band_groups(kind, groups) if self._in_bands else [slice(0, groups)]
        bands = [_Band(kind, rows, span, self._allocate, signed=self._signed) for span in spans]
        offsets = self._allocate((rows, groups, 1), np.float32) if kind.has_offsets else None

        def convert(weight: Weight, source: slice, target: slice) -> None:
            unpacked = weight.unpack(source)
            for band in bands:
                band.fill(target, unpacked, middle)
            if offsets is not None and unpacked.offsets is not None:
                with np.errstate(invalid="ignore"):  # damaged scales are reported as non-finite logits
                    offsets[target] = unpacked.offsets + (middle - unpacked.zero) * unpacked.scales

        self._in_parallel(convert, weights)
        inputs = op.variadic_split(x, 2, [band.columns for band in bands]).outputs() if len(bands) > 1 else [x]
        terms = [matmul(part, band.matrix(stack)) for part, band in zip(inputs, bands, strict=True)]
        if offsets is not None:
            # The integer kernels take no fractional zero point, so a group's offset multiplies the sum of its inputs.
            sums = op.reduce_sum(op.reshape(x, [-1, 1, groups, kind.group_size], False), [3], False)
            terms.append(matmul(sums, _shared_constant(offsets, (*stack, groups), ov.Type.f32)))
        return functools.reduce(op.add, terms)

    def _in_parallel(self, convert: Callable[[Weight, slice, slice], None], weights: Sequence[Weight]) -> None:
        start = 0
        jobs = []  # all are submitted before any is awaited, since an expert may be too small to share among threads
        for weight in weights:
            spans = [(rows, slice(start + rows.start, start + rows.stop)) for rows in weight.chunks()]
            jobs.append([self._workers.submit(convert, weight, source, target) for source, target in spans])
            start += weight.rows
        for weight, its_jobs in zip(weights, jobs, strict=True):
            for job in its_jobs:
                job.result()
            weight.release_pages()
            note_loaded(weight)

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, map_memory(math.prod(shape) * np.dtype(dtype).itemsize))
        self._arrays.append(array)
        return array


class _Band:
    """A range of columns of a quantised matrix.

    Its codes are `signed`, because a zero point would cost a sixth of decode's speed on AVX2. In bfloat16 they are not,
    because OpenVINO then has integer kernels only for unsigned codes.
    """

    def __init__(
        self, kind: WeightType, rows: int, groups: slice, empty: Callable[..., NDArray[Any]], *, signed: bool
    ) -> None:
        self._zero = 0 if signed else 8 if kind.bits <= 4 else 128
        self._groups = groups
        self._nibbles = kind.bits <= 4
        self._shape = (rows, groups.stop - groups.start, kind.group_size)
        self._codes = empty((*self._shape[:2], kind.group_size // 2 if self._nibbles else kind.group_size), np.uint8)
        self._scales = empty((*self._shape[:2], 1), np.float32)
        self.columns = math.prod(self._shape[1:])

    def fill(self, rows: slice, unpacked: Groups, middle: int) -> None:
        """Store this band's columns of some rows. `middle` is the code that stands for zero in `unpacked`."""
        codes: NDArray[Any] = unpacked.codes[:, self._groups] + np.uint8((self._zero - middle) % 256)
        if self._nibbles:
            pairs = codes.view(np.uint16)
            pairs &= 0x0F0F
            codes = pairs | pairs >> 4
        self._codes[rows] = codes
        self._scales[rows] = unpacked.scales[:, self._groups]

    def matrix(self, stack: tuple[int, ...]) -> Any:
        """The band's values, with its rows in the shape `stack`."""
        _, groups, group_size = self._shape
        element = getattr(ov.Type, f"{'u' if self._zero else 'i'}{4 if self._nibbles else 8}")
        codes = op.convert(_shared_constant(self._codes, (*stack, groups, group_size), element), "f32")
        if self._zero:
            codes = op.subtract(codes, op.convert(op.constant(self._zero, element), "f32"))
        values = op.multiply(codes, _shared_constant(self._scales, (*stack, groups, 1), ov.Type.f32))
        return op.reshape(values, [*stack, self.columns], False)


def _quantised_bytes(weight: Weight) -> int:
    """A quantised matrix has codes of 4 or 8 bits, and a float32 for each scale and offset."""
    kind = weight.type
    count = weight.rows * weight.columns
    code_bytes = count // 2 if kind.bits <= 4 else count
    bytes_per_group = 8 if kind.has_offsets else 4
    return code_bytes + count // kind.group_size * bytes_per_group


def _band_groups(kind: WeightType, groups: int) -> list[slice]:
    """Divide a row's groups among the fewest bands of about equal size, cut at multiples of 128 columns."""
    bands = math.ceil(groups * kind.group_size / _WIDEST_NIBBLE_BAND) if kind.bits <= 4 else 1
    unit = 128 // kind.group_size
    size = math.ceil(groups / bands / unit) * unit
    return [slice(start, min(start + size, groups)) for start in range(0, groups, size)]


def _shared_constant(array: NDArray[Any], shape: Sequence[int], element: Any) -> Any:
    return ov.op.Constant(ov.Tensor(array, list(shape), element), shared_memory=True)


def _matmul(x: Any, matrix: Any) -> Any:
    return op.matmul(x, matrix, transpose_a=False, transpose_b=True)
