"""A tensor of a model, left where it is: in the memory-mapped file, in its stored type."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.quants import Bytes, Floats, Groups, WeightType

Rows = slice | NDArray[np.integer[Any]]
ALL_ROWS = slice(None)
_HUGE_PAGE_BYTES = 2**21


@dataclass(frozen=True, eq=False, kw_only=True)
class Weight:
    """A vector, or a matrix of shape [outputs, inputs]. Its methods read only the rows asked for."""

    name: str
    type: WeightType
    shape: tuple[int, ...]
    storage: mmap.mmap | bytes = field(repr=False)
    offset: int = 0
    row_order: NDArray[np.intp] | None = field(default=None, repr=False)  # each row's stored row; some may be left out

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.rows * self.type.row_bytes(self.columns)

    @property
    def origin(self) -> "Weight":
        """The weight as the file stores it. That is this weight, unless it is `Converted`."""
        return self

    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        """The rows' bytes in the stored type: [rows, bytes per row], to be read only."""
        table = np.ndarray((self._stored_rows, self.type.row_bytes(self.columns)), np.uint8, self.storage, self.offset)
        return table[rows if self.row_order is None else self.row_order[rows]]

    def unpack(self, rows: Rows = ALL_ROWS) -> Groups:
        """The rows of a quantised weight, as codes and scales."""
        return self.type.unpack(self.stored(rows))

    def to_float(self, rows: Rows = ALL_ROWS) -> Floats:
        """The rows' values: a new [rows, columns] array. A vector is one row."""
        return self.type.to_float(self.stored(rows))

    def chunks(self, weights: int = 2**19) -> Iterator[slice]:
        """Yield all rows, in runs small enough to convert within the CPU's cache."""
        size = max(1, weights // self.columns)
        return (slice(start, min(start + size, self.rows)) for start in range(0, self.rows, size))

    def touch_pages(self) -> None:
        """Read a byte of each page, so that the system maps them all now."""
        np.frombuffer(self.storage, np.uint8, self._stored_bytes, self.offset)[:: mmap.PAGESIZE].max()

    def release_pages(self) -> None:
        """Drop the file's pages from this process, once a backend has its own copy. Reading maps them again."""
        if isinstance(self.storage, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            # The system may have mapped a whole huge page for the first byte, and so part of the weights before it.
            margin = self.offset % _HUGE_PAGE_BYTES
            self.storage.madvise(mmap.MADV_DONTNEED, self.offset - margin, self._stored_bytes + margin)

    @cached_property
    def _stored_rows(self) -> int:
        return self.rows if self.row_order is None else int(self.row_order.max()) + 1

    @property
    def _stored_bytes(self) -> int:
        return self._stored_rows * self.type.row_bytes(self.columns)
