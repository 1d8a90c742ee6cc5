"""Unpacks the types that store indexes into a table of integers: the IQ, ternary and FP4 types.

Each unpacked code is the integer from the table plus the type's `zero`. The byte layouts are those of GGML's blocks.
"""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.quants.bits import fields, half, take
from runtime_core.graph.quants.types import Bytes, Floats, Unpacked, WeightType

_Int8s = NDArray[np.int8]

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_TWICE_FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)], np.int8)


@cache
def _grid(name: str) -> _Int8s:
    """The type's codebook, which GGML calls a grid. Each row is a run of four or eight integers."""
    import gguf.quants  # slow to import

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return np.array(kind.grid[0, 0], np.int8)


def _look_up(name: str, indexes: NDArray[Any]) -> _Int8s:
    """Replace each index with its run from the type's grid."""
    return _grid(name).take(indexes, axis=0).reshape(len(indexes), -1)


def _codes(numbers: _Int8s, zero: int) -> Bytes:
    """Shift signed integers up by `zero`, to make unsigned codes."""
    return numbers.view(np.uint8) + np.uint8(zero)


def _byte_fields(packed: Bytes, bits: int) -> Bytes:
    """Unpack each byte's fields in turn, lowest first."""
    return fields(packed, 0, packed.shape[1], bits=bits, run=1)


def _apply_signs(magnitudes: _Int8s, signs: Bytes) -> _Int8s:
    """Negate each magnitude whose bit in `signs` is set."""
    negative = np.unpackbits(signs, axis=1, bitorder="little").view(np.int8)
    return (magnitudes ^ -negative) + negative


def _with_parity(sevens: NDArray[Any]) -> Bytes:
    """Complete each seven stored sign bits with the eighth, which makes the number of negative signs even."""
    signs = sevens.astype(np.uint8).reshape(len(sevens), -1) & np.uint8(127)
    return np.asarray(signs | np.bitwise_count(signs) << np.uint8(7))


def _signs_and_factors(words: NDArray[np.uint32]) -> tuple[Bytes, Floats]:
    """Split 32-bit words, each of which holds four times seven sign bits and then its group's 4-bit factor."""
    return _with_parity(words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32)), _odd_factors(words >> 28)


def _odd_factors(factors: NDArray[Any]) -> Floats:
    """Decode stored factors: n stands for 2n + 1."""
    return factors.astype(np.float32) * np.float32(2) + np.float32(1)


def _join_bytes(low: Bytes, high: NDArray[Any]) -> NDArray[np.uint16]:
    return low | high.astype(np.uint16) << np.uint16(8)


def _three_bit_fields(packed: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Unpack the four 3-bit fields in the low 12 bits of each word."""
    return (packed[..., None] >> np.arange(0, 12, 3, dtype=np.uint16) & np.uint16(7)).reshape(len(packed), -1)


def _iq1_s(blocks: Bytes) -> Unpacked:
    groups = take(blocks, 34, 50).view(np.uint16)
    scales = half(blocks, 0) * _odd_factors(groups >> 12 & 7)
    shifts = np.where(groups >> 15, np.float32(-9 / 8), np.float32(-7 / 8))
    indexes = _join_bytes(take(blocks, 2, 34), _three_bit_fields(groups))
    return _codes(_look_up("IQ1_S", indexes), 1), scales, scales * shifts


def _iq1_m(blocks: Bytes) -> Unpacked:
    """Each run of eight is shifted up or down by 1/8. The block's scale is in the top four bits of four words."""
    extra = _byte_fields(take(blocks, 32, 48), 4)
    words = take(blocks, 48, 56).view(np.uint16)
    common = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1, keepdims=True)
    shifts = np.where(extra & 8, np.int8(-1), np.int8(1)).repeat(8, axis=1)
    eighths = _look_up("IQ1_S", _join_bytes(take(blocks, 0, 32), extra & 7)) * np.int8(8) + shifts
    return _codes(eighths, 16), common.view(np.float16) * _odd_factors(_three_bit_fields(words)) / np.float32(8), None


def _iq2_xxs(blocks: Bytes) -> Unpacked:
    groups = take(blocks, 2, 66).reshape(len(blocks), 8, 8)
    signs, factors = _signs_and_factors(groups.view(np.uint32)[..., 1])
    magnitudes = _look_up("IQ2_XXS", groups[..., :4])
    return _codes(_apply_signs(magnitudes, signs), 128), half(blocks, 0) * factors / 8, None


def _iq2_xs(blocks: Bytes) -> Unpacked:
    runs = take(blocks, 2, 66).view(np.uint16)
    numbers = _apply_signs(_look_up("IQ2_XS", runs & 511), _with_parity(runs >> 9))
    return _codes(numbers, 128), half(blocks, 0) * _odd_factors(_byte_fields(take(blocks, 66, 74), 4)) / 8, None


def _iq2_s(blocks: Bytes) -> Unpacked:
    magnitudes = _look_up("IQ2_S", _join_bytes(take(blocks, 2, 34), _byte_fields(take(blocks, 66, 74), 2)))
    scales = half(blocks, 0) * _odd_factors(_byte_fields(take(blocks, 74, 82), 4)) / 8
    return _codes(_apply_signs(magnitudes, take(blocks, 34, 66)), 128), scales, None


def _iq3_xxs(blocks: Bytes) -> Unpacked:
    """The grid's integers are all even, so they are halved to fit six bits, and the scales are doubled."""
    signs, factors = _signs_and_factors(take(blocks, 66, 98).view(np.uint32))
    halves = _look_up("IQ3_XXS", take(blocks, 2, 66)) >> np.int8(1)
    return _codes(_apply_signs(halves, signs), 32), half(blocks, 0) * factors / 2, None


def _iq3_s(blocks: Bytes) -> Unpacked:
    magnitudes = _look_up("IQ3_S", _join_bytes(take(blocks, 2, 66), _byte_fields(take(blocks, 66, 74), 1)))
    scales = half(blocks, 0) * _odd_factors(_byte_fields(take(blocks, 106, 110), 4))
    return _codes(_apply_signs(magnitudes, take(blocks, 74, 106)), 16), scales, None


def _iq4_nl(blocks: Bytes) -> Unpacked:
    return _codes(_IQ4_LEVELS, 128).take(fields(blocks, 2, 18, bits=4, run=16)), half(blocks, 0), None


def _iq4_xs(blocks: Bytes) -> Unpacked:
    factors = _byte_fields(take(blocks, 4, 8), 4) | _byte_fields(take(blocks, 2, 4), 2) * np.uint8(16)
    scales = half(blocks, 0) * (factors.view(np.int8) - np.int8(32))
    return _codes(_IQ4_LEVELS, 128).take(fields(blocks, 8, 136, bits=4, run=16)), scales, None


def _tq1_0(blocks: Bytes) -> Unpacked:
    """Each byte is read as a fraction of 256, whose digits in base 3 are the codes."""
    spans = ((0, 32, 5), (32, 48, 5), (48, 52, 4))  # start, stop, and digits in each byte
    moved = [blocks[:, start:stop] * np.uint8(3**digit) for start, stop, digits in spans for digit in range(digits)]
    return (np.hstack(moved) * np.uint16(3) >> 8).astype(np.uint8), half(blocks, 52).repeat(8, axis=1), None


def _tq2_0(blocks: Bytes) -> Unpacked:
    return fields(blocks, 0, 64, bits=2, run=32), half(blocks, 64).repeat(8, axis=1), None


def _mxfp4(blocks: Bytes) -> Unpacked:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _codes(_TWICE_FP4, 16).take(fields(blocks, 1, 17, bits=4, run=16)), scales, None


def _nvfp4(blocks: Bytes) -> Unpacked:
    """Each scale is an 8-bit float with four bits of exponent and three of mantissa. GGML reads its NaN as zero."""
    stored = blocks[:, :4].astype(np.int32)
    exponents = stored >> 3 & 15
    mantissas = np.where(stored & 0x78, 8, 0) + (stored & 7)
    scales = np.ldexp(np.where(stored == 127, 0, mantissas).astype(np.float32), np.maximum(exponents, 1) - 11)
    return _codes(_TWICE_FP4, 16).take(fields(blocks, 4, 36, bits=4, run=8)), scales, None


_codebook_type = partial(WeightType, is_codebook=True)


def _grid_type(name: str, block_size: int, block_bytes: int, **fields: Any) -> WeightType:
    grid = partial(_grid, "IQ1_S" if name == "IQ1_M" else name)
    return _codebook_type(name, block_size, block_bytes, grid=grid, **fields)


CODEBOOK_TYPES = (
    _codebook_type("IQ4_NL", 32, 18, bits=8, group_size=32, zero=128, unpack_blocks=_iq4_nl),
    _codebook_type("IQ4_XS", 256, 136, bits=8, group_size=32, zero=128, unpack_blocks=_iq4_xs),
    _grid_type("IQ2_XS", 256, 74, bits=8, group_size=16, zero=128, unpack_blocks=_iq2_xs),
    _grid_type("IQ2_XXS", 256, 66, bits=8, group_size=32, zero=128, unpack_blocks=_iq2_xxs),
    _grid_type("IQ2_S", 256, 82, bits=8, group_size=16, zero=128, unpack_blocks=_iq2_s),
    _grid_type("IQ3_XXS", 256, 98, bits=6, group_size=32, zero=32, unpack_blocks=_iq3_xxs),
    _grid_type("IQ3_S", 256, 110, bits=5, group_size=32, zero=16, unpack_blocks=_iq3_s),
    _grid_type("IQ1_S", 256, 50, bits=2, group_size=32, has_offsets=True, unpack_blocks=_iq1_s),
    _grid_type("IQ1_M", 256, 56, bits=5, group_size=16, zero=16, unpack_blocks=_iq1_m),
    _codebook_type("TQ1_0", 256, 54, bits=2, group_size=32, zero=1, unpack_blocks=_tq1_0),
    _codebook_type("TQ2_0", 256, 66, bits=2, group_size=32, zero=1, unpack_blocks=_tq2_0),
    _codebook_type("MXFP4", 32, 17, bits=5, group_size=32, zero=16, unpack_blocks=_mxfp4),
    _codebook_type("NVFP4", 64, 36, bits=5, group_size=16, zero=16, unpack_blocks=_nvfp4),
)
