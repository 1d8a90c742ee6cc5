"""Lays weights out as kernels/matrix.cuh reads them: float16, or codes in planes of bits with float16 scales."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import round_up
from runtime_core.errors import UnsupportedError
from runtime_core.graph import Weight

CHUNK_COLUMNS, PIECE_COLUMNS = 128, 32
_PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}  # a code's low and high bits


def can_pack(weight: Weight) -> bool:
    kind = weight.type
    return (kind.bits in _PLANES and kind.group_size in (16, 32)) if kind.bits else kind.block_size == 1


def bits_of(weight: Weight) -> int:
    return weight.type.bits or 16


def padded_columns(weight: Weight) -> int:
    return round_up(weight.columns, CHUNK_COLUMNS)


def row_bytes(weight: Weight) -> dict[str, int]:
    """A row's size in each plane that the weight has."""
    kind, columns = weight.type, padded_columns(weight)
    if not kind.bits:
        return {"low": 2 * columns}
    (low, high), scales = _PLANES[kind.bits], 2 * columns // kind.group_size
    sizes = {"low": low * columns // 8, "high": high * columns // 8, "scales": scales}
    return {name: size for name, size in (sizes | {"offsets": scales * kind.has_offsets}).items() if size}


def pack(weight: Weight, rows: slice) -> dict[str, NDArray[Any]]:
    """Those rows of each plane."""
    kind, columns = weight.type, padded_columns(weight)
    if not kind.bits:
        values = weight.stored(rows).view(np.float16) if kind.name == "F16" else _halves(weight, weight.to_float(rows))
        return {"low": _padded(values, columns)}
    groups, (low, high) = weight.unpack(rows), _PLANES[kind.bits]
    pairs = _pairs_by_lane(_padded(groups.codes.reshape(len(groups.codes), -1), columns))
    planes = {"low": _plane(pairs, low)} | ({"high": _plane(pairs >> np.uint32(low), high)} if high else {})
    for name, factors in (("scales", groups.scales), ("offsets", groups.offsets)):
        if factors is not None:
            halves = _padded(_halves(weight, factors[:, :, 0]), columns // kind.group_size)
            planes[name] = halves.reshape(-1, 4, PIECE_COLUMNS // kind.group_size).swapaxes(1, 2).copy()
    return planes


def _halves(weight: Weight, values: NDArray[np.float32]) -> NDArray[np.float16]:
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
    """Each two neighbouring codes as the halves of a word, with the 16 pairs of a lane together."""
    by_lane = codes.view(np.uint64).reshape(-1, 4, 4).swapaxes(1, 2).copy()
    return by_lane.view(np.uint8).astype(np.uint16).view(np.uint32)


def _plane(pairs: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    fields = (pairs & np.uint32((2**bits - 1) * 0x10001)).reshape(-1, 16 // bits)
    words = fields[:, 0].copy()
    for index in range(1, 16 // bits):
        words |= fields[:, index] << index * bits
    return words
