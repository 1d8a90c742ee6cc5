"""A weight type, and the form that its blocks unpack to."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Unpacked = tuple[Bytes, Floats, Floats | None]  # the codes, scales and offsets of some blocks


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
        with np.errstate(all="ignore"):  # damaged scales are reported as non-finite logits
            values *= self.scales
            if self.offsets is not None:
                values += self.offsets
        return values.reshape(len(values), -1)


@dataclass(frozen=True)
class WeightType:
    """A GGML tensor type. A row is a whole number of blocks."""

    name: str
    block_size: int  # weights in a block
    block_bytes: int
    bits: int = 0  # of one code; 0 for a type that does not unpack to `Groups`
    group_size: int = 0  # codes that share a scale
    zero: int = 0  # the code that is subtracted before scaling
    has_offsets: bool = False
    is_codebook: bool = False  # whether its codes are stored as indexes, and so grow as they are unpacked
    unpack_blocks: Callable[[Bytes], Unpacked] | None = None
    grid: Callable[[], NDArray[np.int8]] | None = None  # gives the runs of integers that IQ1 to IQ3 store indexes of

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
