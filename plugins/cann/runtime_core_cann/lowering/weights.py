"""The forms that weights take on the device. A lowering names the form that it wants, and the program uploads it."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Weight
from runtime_core_cann.ascendcl.tensor import F32, INT4, INT8, DType, Tensor

Array = NDArray[Any]

GROUP_SIZE = 32
CODE_TYPES = {"Q8_0": INT8, "Q4_0": INT4}
LARGEST_SIDE = 65_535  # the most rows or columns of a weight in a quantised or grouped product
_CHUNK = 2**19  # weights that are converted at a time


@dataclass(frozen=True, kw_only=True)
class Resident:
    """Memory that is filled when the model is loaded. Those with equal keys are uploaded only once."""

    key: Hashable
    nbytes: int = field(compare=False)
    parts: Callable[[], Iterable[Array]] = field(compare=False)  # yields its content, in order
    weights: tuple[Weight, ...] = field(compare=False)  # that it is made from
    widened: bool = field(compare=False)  # whether those are quantised, and it holds them as floats


def constant(values: Array | float, dtype: DType = F32) -> Tensor:
    """A few numbers."""
    numbers = dtype.encode(np.atleast_1d(values))
    return _resident(numbers.tobytes(), (), dtype, numbers.shape, lambda: [numbers])


def zeros(dtype: DType, *shape: int) -> Tensor:
    return _resident((dtype, shape), (), dtype, shape, lambda: [np.zeros(shape[1:], dtype.on_host)] * shape[0])


def dense(weight: Weight, dtype: DType) -> Tensor:
    """A weight as floats, [rows, columns]."""
    return stacked((weight,), dtype).reshape(weight.rows, weight.columns)


def stacked(weights: tuple[Weight, ...], dtype: DType) -> Tensor:
    """Weights of one shape and type as floats, [weights, rows, columns]."""

    def parts() -> Iterator[Array]:
        for weight in weights:
            for rows in weight.chunks(_CHUNK):
                yield weight.stored(rows) if weight.type.name == dtype.name else dtype.encode(weight.to_float(rows))

    shape = len(weights), weights[0].rows, weights[0].columns
    return _resident(dtype, weights, dtype, shape, parts, widened=bool(weights[0].type.bits))


def quantised(weights: tuple[Weight, ...], rows: range, half: DType) -> tuple[Tensor, Tensor]:
    """Some rows of Q8_0 or Q4_0 matrices, as codes [weights, columns, rows] and scales [weights, groups, rows].

    That is the order which Huawei recommends for products with groups. A row of zeros follows an odd number of rows,
    since two 4-bit codes share a byte.
    """
    dtype = CODE_TYPES[weights[0].type.name]
    columns = weights[0].columns
    count = len(rows) + len(rows) % 2

    def transposed(read: Callable[[slice], Array], height: int, on_host: Any) -> Array:
        result = np.zeros((height, count), on_host)
        at_once = max(1, _CHUNK // columns)
        for done in range(0, len(rows), at_once):
            chunk = rows[done : done + at_once]
            result[:, done : done + len(chunk)] = read(slice(chunk.start, chunk.stop)).reshape(len(chunk), -1).T
        return result

    def codes(weight: Weight) -> Array:
        """The first of two 4-bit codes is the low half of their byte."""
        signed = transposed(lambda chunk: _signed_codes(weight, chunk), columns, np.uint8)
        return signed if dtype is INT8 else signed[:, ::2] & 15 | signed[:, 1::2] << 4

    def scales(weight: Weight) -> Array:
        """Both Q8_0 and Q4_0 begin each block with its scale, in float16."""
        step = weight.type.block_bytes // 2
        return half.encode(transposed(lambda chunk: weight.stored(chunk).view(np.float16)[:, ::step], groups, "f2"))

    groups = columns // GROUP_SIZE
    return (
        _resident(("codes", rows), weights, dtype, (len(weights), columns, count), lambda: map(codes, weights)),
        _resident(("scales", rows), weights, half, (len(weights), groups, count), lambda: map(scales, weights)),
    )


def unpacked(table: Weight) -> list[Tensor]:
    """A quantised table's codes, scales and any offsets, each as [rows, groups, its size], so that rows can be read."""

    def form(name: str, dtype: DType, size: int, read: Callable[[slice], Any]) -> Tensor:
        shape = table.rows, table.columns // table.type.group_size, size
        return _resident(name, (table,), dtype, shape, lambda: map(read, table.chunks(_CHUNK)))

    codes = form("table codes", INT8, table.type.group_size, lambda rows: _signed_codes(table, rows))
    scales = form("table scales", F32, 1, lambda rows: table.unpack(rows).scales)
    offsets = form("table offsets", F32, 1, lambda rows: table.unpack(rows).offsets)
    return [codes, scales, offsets] if table.type.has_offsets else [codes, scales]


def _signed_codes(weight: Weight, rows: slice) -> Array:
    """The rows' codes in two's complement, one to a byte."""
    return weight.unpack(rows).codes - np.uint8(weight.type.zero)


def _resident(
    form: Hashable,
    weights: tuple[Weight, ...],
    dtype: DType,
    shape: tuple[int, ...],
    parts: Callable[[], Iterable[Array]],
    *,
    widened: bool = False,
) -> Tensor:
    nbytes = Tensor.dense(None, dtype, *shape).nbytes
    memory = Resident(key=(form, weights), nbytes=nbytes, parts=parts, weights=weights, widened=widened)
    return Tensor.dense(memory, dtype, *shape)
