"""Weights whose bytes a file holds in another order, and which are put in order as their rows are read."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.quants import WEIGHT_TYPES, Bytes
from runtime_core.graph.weight import ALL_ROWS, Rows, Weight

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_MXFP4_BLOCK = np.dtype([("scale", np.uint8), ("codes", "V16")])
_BYTES_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False, kw_only=True)
class JoinedMXFP4(Weight):
    """MXFP4 that safetensors hold as two tensors of bytes, with a row of each for a row of this weight.

    There, byte j of a block has the values 2j and 2j + 1. In GGML's block it has j and j + 16, and follows the scale.
    """

    codes: Weight
    scales: Weight

    @classmethod
    def of(cls, name: str, codes: Weight, scales: Weight) -> "JoinedMXFP4":
        shape = (*codes.shape[:-1], 2 * codes.columns)
        return cls(name=name, type=WEIGHT_TYPES["MXFP4"], shape=shape, storage=b"", codes=codes, scales=scales)

    def with_rows(self, choose: Callable[[Weight], Weight]) -> "JoinedMXFP4":
        """The rows that `choose` takes from a plain weight."""
        return self.of(self.name, choose(self.codes), choose(self.scales))

    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        wanted = np.arange(self.rows)[rows]
        blocks = np.empty((len(wanted), self.scales.columns), _MXFP4_BLOCK)
        blocks["scale"] = self.scales.stored(wanted)
        at_once = max(1, _BYTES_AT_ONCE // self.codes.columns)
        for start in range(0, len(wanted), at_once):
            halves = self.codes.stored(wanted[start : start + at_once]).view(np.uint64)
            first, second = halves[:, 0::2], halves[:, 1::2]
            even = (first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4).view(np.uint8)
            odd = (first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES).view(np.uint8)
            blocks["codes"][start : start + at_once] = (odd.astype(np.uint16) << 8 | even).view("V16")
        return blocks.view(np.uint8)

    def touch_pages(self) -> None:
        self.codes.touch_pages()
        self.scales.touch_pages()

    def release_pages(self) -> None:
        self.codes.release_pages()
        self.scales.release_pages()


@dataclass(frozen=True, eq=False, kw_only=True)
class FromColumns(Weight):
    """A matrix whose rows are the `chosen` columns of `source`, which holds floats as [inputs, outputs]."""

    source: Weight
    chosen: NDArray[np.intp] = field(repr=False)

    @classmethod
    def of(cls, source: Weight, chosen: NDArray[np.intp]) -> "FromColumns":
        shape = (len(chosen), source.rows)
        return cls(name=source.name, type=source.type, shape=shape, storage=b"", source=source, chosen=chosen)

    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        values = self.source.stored().view(f"u{self.type.block_bytes}")
        return np.ascontiguousarray(values.T[self.chosen[rows]]).view(np.uint8)

    def touch_pages(self) -> None:
        self.source.touch_pages()

    def release_pages(self) -> None:
        self.source.release_pages()
