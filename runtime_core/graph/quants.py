"""The types that weights are stored in, and how their blocks unpack.

Every quantised type unpacks without loss to one form, `Groups`, so a backend needs few inner loops.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
_Unpacked = tuple[Bytes, Floats, Floats | None]


@dataclass(frozen=True, kw_only=True)
class Groups:
    """Rows of quantised weights, whose values are `scales * (codes - zero) + offsets`."""

    codes: Bytes  # [rows, groups, group size], one code to a byte
    scales: Floats  # [rows, groups, 1]
    offsets: Floats | None  # like scales; None for a symmetric type
    zero: int

    def to_float(self) -> Floats:
        values = self.codes.astype(np.float32)
        values -= self.zero
        with np.errstate(invalid="ignore"):  # damaged scales are reported as non-finite logits
            values *= self.scales
            if self.offsets is not None:
                values += self.offsets
        return values.reshape(len(values), -1)


@dataclass(frozen=True)
class WeightType:
    """A GGML tensor type. A row is a whole number of blocks."""

    name: str
    block_size: int  # weights
    block_bytes: int
    bits: int = 0  # of one code; 0 for a type that does not unpack to `Groups`
    group_size: int = 0  # codes that share a scale
    zero: int = 0
    has_offsets: bool = False
    unpack_blocks: Callable[[Bytes], _Unpacked] | None = None

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def to_float(self, rows: Bytes) -> Floats:
        match self.name:
            case "F32":
                return rows.view(np.float32).copy()
            case "F16":
                return rows.view(np.float16).astype(np.float32)
            case "BF16":  # the upper half of a float32
                return np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return self.unpack(rows).to_float()

    def unpack(self, rows: Bytes) -> Groups:
        if self.unpack_blocks is None:
            raise TypeError(f"{self.name} does not unpack to groups")
        with np.errstate(invalid="ignore"):
            codes, scales, offsets = self.unpack_blocks(rows.reshape(-1, self.block_bytes))
        return Groups(
            codes=codes.reshape(len(rows), -1, self.group_size),
            scales=scales.reshape(len(rows), -1, 1),
            offsets=None if offsets is None else offsets.reshape(len(rows), -1, 1),
            zero=self.zero,
        )


def _take(blocks: Bytes, start: int, stop: int) -> Bytes:
    """A contiguous copy of one field of each block. Moving it as one item is several times faster than by byte."""
    return blocks[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)


def _half(blocks: Bytes, start: int) -> Floats:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _fields(blocks: Bytes, start: int, stop: int, *, bits: int, run: int) -> Bytes:
    """Spread packed fields to a byte each. Each `run` bytes give all their lowest fields, then the next, and so on."""
    packed = _take(blocks, start, stop).reshape(-1)
    fields = np.empty((len(packed) // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        fields[:, index] = ((packed >> index * bits) & (2**bits - 1)).view(f"V{run}")
    return fields.view(np.uint8).reshape(len(blocks), -1)


def _five_bit_codes(blocks: Bytes, start: int) -> Bytes:
    high = np.unpackbits(_take(blocks, start, start + 4), bitorder="little").reshape(-1, 32)
    return _fields(blocks, start + 4, start + 20, bits=4, run=16) | high * np.uint8(16)


def _six_bit_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    """The scales and offsets of Q4_K and Q5_K: sixteen 6-bit factors in twelve bytes."""
    scales, minima, rest = (_take(blocks, start, start + 4) for start in (4, 8, 12))
    scales = np.hstack([scales & 63, (rest & 15) | (scales >> 6 << 4)])
    minima = np.hstack([minima & 63, (rest >> 4) | (minima >> 6 << 4)])
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _q8_0(blocks: Bytes) -> _Unpacked:
    return _take(blocks, 2, 34) ^ np.uint8(128), _half(blocks, 0), None


def _q4_0(blocks: Bytes) -> _Unpacked:
    return _fields(blocks, 2, 18, bits=4, run=16), _half(blocks, 0), None


def _q4_1(blocks: Bytes) -> _Unpacked:
    return _fields(blocks, 4, 20, bits=4, run=16), _half(blocks, 0), _half(blocks, 2)


def _q5_0(blocks: Bytes) -> _Unpacked:
    return _five_bit_codes(blocks, 2), _half(blocks, 0), None


def _q5_1(blocks: Bytes) -> _Unpacked:
    return _five_bit_codes(blocks, 4), _half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: Bytes) -> _Unpacked:
    factors = _take(blocks, 0, 16)
    codes = _fields(blocks, 16, 80, bits=2, run=32)
    return codes, _half(blocks, 80) * (factors & 15), -_half(blocks, 82) * (factors >> 4)


def _q3_k(blocks: Bytes) -> _Unpacked:
    codes = _fields(blocks, 32, 96, bits=2, run=32) | _fields(blocks, 0, 32, bits=1, run=32) * np.uint8(4)
    factors = _fields(blocks, 96, 104, bits=4, run=8) | _fields(blocks, 104, 108, bits=2, run=4) * np.uint8(16)
    return codes, _half(blocks, 108) * (factors.view(np.int8) - np.int8(32)), None


def _q4_k(blocks: Bytes) -> _Unpacked:
    return _fields(blocks, 16, 144, bits=4, run=32), *_six_bit_scales(blocks)


def _q5_k(blocks: Bytes) -> _Unpacked:
    codes = _fields(blocks, 48, 176, bits=4, run=32) | _fields(blocks, 16, 48, bits=1, run=32) * np.uint8(16)
    return codes, *_six_bit_scales(blocks)


def _q6_k(blocks: Bytes) -> _Unpacked:
    codes = _fields(blocks, 0, 128, bits=4, run=64) | _fields(blocks, 128, 192, bits=2, run=32) * np.uint8(16)
    return codes, _half(blocks, 208) * _take(blocks, 192, 208).view(np.int8), None


WEIGHT_TYPES = {
    weight_type.name: weight_type
    for weight_type in (
        WeightType("F32", 1, 4),
        WeightType("F16", 1, 2),
        WeightType("BF16", 1, 2),
        WeightType("Q8_0", 32, 34, bits=8, group_size=32, zero=128, unpack_blocks=_q8_0),
        WeightType("Q4_0", 32, 18, bits=4, group_size=32, zero=8, unpack_blocks=_q4_0),
        WeightType("Q4_1", 32, 20, bits=4, group_size=32, has_offsets=True, unpack_blocks=_q4_1),
        WeightType("Q5_0", 32, 22, bits=5, group_size=32, zero=16, unpack_blocks=_q5_0),
        WeightType("Q5_1", 32, 24, bits=5, group_size=32, has_offsets=True, unpack_blocks=_q5_1),
        WeightType("Q2_K", 256, 84, bits=2, group_size=16, has_offsets=True, unpack_blocks=_q2_k),
        WeightType("Q3_K", 256, 110, bits=3, group_size=16, zero=4, unpack_blocks=_q3_k),
        WeightType("Q4_K", 256, 144, bits=4, group_size=32, has_offsets=True, unpack_blocks=_q4_k),
        WeightType("Q5_K", 256, 176, bits=5, group_size=32, has_offsets=True, unpack_blocks=_q5_k),
        WeightType("Q6_K", 256, 210, bits=6, group_size=16, zero=32, unpack_blocks=_q6_k),
    )
}
