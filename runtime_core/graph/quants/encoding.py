"""Quantises weights, and packs them as blocks of 32: a float16 scale, perhaps an offset, and then the codes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.quants.types import Bytes, Floats, Groups, WeightType


def quantise(values: Floats, kind: WeightType) -> Groups:
    """Round rows to Q8_0 or Q4_0 as llama.cpp does. `values` is overwritten."""
    groups = values.reshape(len(values), -1, kind.group_size)
    transposed = np.ascontiguousarray(groups.reshape(-1, kind.group_size).T)  # NumPy is slow along a short axis
    highest, lowest = (extreme(transposed, axis=0).reshape(len(values), -1, 1) for extreme in (np.max, np.min))
    with np.errstate(all="ignore"):  # a weight that is not finite gives a scale that is not finite
        if kind.bits == 8:
            scales = np.maximum(highest, -lowest) / np.float32(127)
        else:  # the weight of the largest magnitude becomes -8, since there is no +8
            scales = np.where(highest > -lowest, highest, lowest) / np.float32(-kind.zero)
        groups *= np.where(np.abs(scales) > 1e-30, np.float32(1) / scales, np.float32(0))
        groups += np.float32(kind.zero + 0.5)
        codes = groups.astype(np.uint8)
    return Groups(codes=np.minimum(codes, 2**kind.bits - 1, out=codes), scales=scales, offsets=None, zero=kind.zero)


def to_blocks(groups: Groups, kind: WeightType) -> Bytes:
    """Pack groups as the stored blocks of `kind`, [rows, bytes].

    `kind` must have the same groups of 32, and codes of 4, 5 or 8 bits that are wide enough for these.
    """
    codes = groups.codes.reshape(-1, 32) + np.uint8(kind.zero - groups.zero)
    factors = [each for each in (groups.scales, groups.offsets) if each is not None]
    with np.errstate(over="ignore"):  # an overflow is reported later, as non-finite logits
        parts: list[NDArray[Any]] = [each.reshape(len(codes), -1).astype(np.float16).view(np.uint8) for each in factors]
    if kind.bits == 5:
        parts.append(np.packbits(codes & 16, axis=1, bitorder="little"))
    if kind.bits == 8:
        parts.append(codes ^ np.uint8(128))  # stored as signed bytes
    else:
        parts.append(codes[:, :16] & 15 | codes[:, 16:] << 4)
    return np.hstack(parts).reshape(len(groups.codes), -1)
