"""Unpacks the types whose weights are a linear function of their stored codes: Q4_0 to Q8_0, and the K types."""

import numpy as np

from runtime_core.graph.quants.bits import fields, half, take
from runtime_core.graph.quants.types import Bytes, Floats, Unpacked, WeightType


def _five_bit_codes(blocks: Bytes, start: int) -> Bytes:
    high = np.unpackbits(take(blocks, start, start + 4), bitorder="little").reshape(-1, 32)
    return fields(blocks, start + 4, start + 20, bits=4, run=16) | high * np.uint8(16)


def _six_bit_scales(blocks: Bytes) -> tuple[Floats, Floats]:
    """Unpack the scales and offsets of Q4_K and Q5_K, which are sixteen 6-bit factors in twelve bytes."""
    scales, minima, rest = (take(blocks, start, start + 4) for start in (4, 8, 12))
    scales = np.hstack([scales & 63, (rest & 15) | (scales >> 6 << 4)])
    minima = np.hstack([minima & 63, (rest >> 4) | (minima >> 6 << 4)])
    return half(blocks, 0) * scales, -half(blocks, 2) * minima


def _q8_0(blocks: Bytes) -> Unpacked:
    return take(blocks, 2, 34) ^ np.uint8(128), half(blocks, 0), None


def _q4_0(blocks: Bytes) -> Unpacked:
    return fields(blocks, 2, 18, bits=4, run=16), half(blocks, 0), None


def _q4_1(blocks: Bytes) -> Unpacked:
    return fields(blocks, 4, 20, bits=4, run=16), half(blocks, 0), half(blocks, 2)


def _q5_0(blocks: Bytes) -> Unpacked:
    return _five_bit_codes(blocks, 2), half(blocks, 0), None


def _q5_1(blocks: Bytes) -> Unpacked:
    return _five_bit_codes(blocks, 4), half(blocks, 0), half(blocks, 2)


def _q2_k(blocks: Bytes) -> Unpacked:
    factors = take(blocks, 0, 16)
    codes = fields(blocks, 16, 80, bits=2, run=32)
    return codes, half(blocks, 80) * (factors & 15), -half(blocks, 82) * (factors >> 4)


def _q3_k(blocks: Bytes) -> Unpacked:
    codes = fields(blocks, 32, 96, bits=2, run=32) | fields(blocks, 0, 32, bits=1, run=32) * np.uint8(4)
    factors = fields(blocks, 96, 104, bits=4, run=8) | fields(blocks, 104, 108, bits=2, run=4) * np.uint8(16)
    return codes, half(blocks, 108) * (factors.view(np.int8) - np.int8(32)), None


def _q4_k(blocks: Bytes) -> Unpacked:
    return fields(blocks, 16, 144, bits=4, run=32), *_six_bit_scales(blocks)


def _q5_k(blocks: Bytes) -> Unpacked:
    codes = fields(blocks, 48, 176, bits=4, run=32) | fields(blocks, 16, 48, bits=1, run=32) * np.uint8(16)
    return codes, *_six_bit_scales(blocks)


def _q6_k(blocks: Bytes) -> Unpacked:
    codes = fields(blocks, 0, 128, bits=4, run=64) | fields(blocks, 128, 192, bits=2, run=32) * np.uint8(16)
    return codes, half(blocks, 208) * take(blocks, 192, 208).view(np.int8), None


LINEAR_TYPES = (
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
