"""Lays weights out as kernels/matrix.cuh reads them, in arrays called planes.

A float weight has one plane, of float16 or bfloat16. A quantised weight has planes for the low and the high bits of its
codes, and for its float16 scales and offsets.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import round_up
from runtime_core.errors import UnsupportedError
from runtime_core.graph import Weight

CHUNK_COLUMNS = 128
PIECE_COLUMNS = 32
_PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}  # bits: (low bits, high bits)
_FP4_TYPES = ("MXFP4", "NVFP4")
# Those types unpack to twice their value plus 16. This table turns that back into their own four bits.
_FP4_CODES = np.zeros(32, np.uint8)
_FP4_CODES[16 + np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel()] = np.arange(16)


def can_pack(weight: Weight) -> bool:
    kind = weight.type
    return (kind.bits in _PLANES and kind.group_size in (16, 32)) if kind.bits else kind.block_size == 1


def is_fp4(weight: Weight) -> bool:
    return weight.type.name in _FP4_TYPES


def bits_of(weight: Weight) -> int:
    return 4 if is_fp4(weight) else weight.type.bits or 16


def padded_columns(weight: Weight) -> int:
    return round_up(weight.columns, CHUNK_COLUMNS)


def row_bytes(weight: Weight) -> dict[str, int]:
    """The bytes of one row in each plane that the weight has, by the plane's name."""
    kind = weight.type
    columns = padded_columns(weight)
    if not kind.bits:
        return {"low": 2 * columns}
    low, high = _PLANES[bits_of(weight)]
    scales = 2 * columns // kind.group_size
    offsets = scales if kind.has_offsets else 0
    sizes = {"low": low * columns // 8, "high": high * columns // 8, "scales": scales, "offsets": offsets}
    return {name: size for name, size in sizes.items() if size}


def pack(weight: Weight, rows: slice, *, bfloat: bool = False) -> dict[str, NDArray[Any]]:
    """Pack some rows, and return their part of each plane, by the plane's name. With `bfloat`, BF16 stays as it is."""
    kind = weight.type
    columns = padded_columns(weight)
    if not kind.bits:
        as_stored = bfloat or kind.name == "F16"
        values = weight.stored(rows).view(np.float16) if as_stored else _to_float16(weight, weight.to_float(rows))
        return {"low": _padded(values, columns)}
    groups = weight.unpack(rows)
    low, high = _PLANES[bits_of(weight)]
    codes = _FP4_CODES.take(groups.codes) if is_fp4(weight) else groups.codes
    pairs = _pairs_by_lane(_padded(codes.reshape(len(codes), -1), columns))
    planes: dict[str, NDArray[Any]] = {"low": _bit_plane(pairs, low)}
    if high:
        planes["high"] = _bit_plane(pairs >> np.uint32(low), high)
    for name, factors in (("scales", groups.scales), ("offsets", groups.offsets)):
        if factors is not None:
            halves = _padded(_to_float16(weight, factors[:, :, 0]), columns // kind.group_size)
            planes[name] = halves.reshape(-1, 4, PIECE_COLUMNS // kind.group_size).swapaxes(1, 2).copy()
    return planes


def _to_float16(weight: Weight, values: NDArray[np.float32]) -> NDArray[np.float16]:
    try:
        with np.errstate(all="ignore", over="raise"):
            return values.astype(np.float16)
    except FloatingPointError:
        raise UnsupportedError(
            f"{weight.name} has values beyond the range of float16, in which CUDA multiplies",
            remedy="use another device",
        ) from None


def _padded(values: NDArray[Any], columns: int) -> NDArray[Any]:
    missing = columns - values.shape[1]
    return np.pad(values, [(0, 0), (0, missing)]) if missing else np.ascontiguousarray(values)


def _pairs_by_lane(codes: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Put each two neighbouring codes in the halves of a word, and the 16 words that one lane reads side by side."""
    by_lane = codes.view(np.uint64).reshape(-1, 4, 4).swapaxes(1, 2).copy()
    return by_lane.view(np.uint8).astype(np.uint16).view(np.uint32)


def _bit_plane(pairs: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    """Pack the lowest `bits` bits of each code tightly, keeping a pair's codes in the two halves of one word."""
    fields = (pairs & np.uint32((2**bits - 1) * 0x10001)).reshape(-1, 16 // bits)
    words = fields[:, 0].copy()
    for index in range(1, 16 // bits):
        words |= fields[:, index] << index * bits
    return words
