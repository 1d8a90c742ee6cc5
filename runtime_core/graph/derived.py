"""Weights that no file holds, which decompositions need."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from runtime_core.graph.quants import WEIGHT_TYPES, Bytes, Floats
from runtime_core.graph.weight import ALL_ROWS, Rows, Weight


def float_weight(name: str, values: Floats) -> Weight:
    return Weight(name=name, type=WEIGHT_TYPES["F32"], shape=values.shape, storage=values.astype(np.float32).tobytes())


@lru_cache(maxsize=64)
def selection(columns: bytes, width: int) -> Weight:
    """The matrix that picks these int32 `columns` from a row. Layers share it, and it is filled only as it is read."""
    return _Selection(name="selection", type=WEIGHT_TYPES["F16"], shape=(len(columns) // 4, width), storage=columns)


class Computed(Weight):
    """A weight whose rows are computed as they are read, and which so has no pages of its own in a file."""

    def touch_pages(self) -> None:
        pass

    def release_pages(self) -> None:
        pass


class _Selection(Computed):
    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        chosen = np.frombuffer(self.storage, np.int32)[rows]
        return np.asarray(chosen[:, None] == np.arange(self.columns), np.float16).view(np.uint8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Transposed(Computed):
    """`source` as a stack of `count` matrices, each transposed. A quantised one becomes float32."""

    source: Weight
    count: int

    @classmethod
    def of(cls, source: Weight, count: int) -> "Transposed":
        shape = (count * source.columns, source.rows // count)
        kind = WEIGHT_TYPES["F32"] if source.type.bits else source.type
        return cls(name=source.name, type=kind, shape=shape, storage=b"", source=source, count=count)

    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        matrices, columns = np.divmod(np.arange(self.rows)[rows], self.source.columns)
        values = np.empty((len(matrices), self.columns), f"u{self.type.row_bytes(1)}")
        for matrix in np.unique(matrices):
            wanted = matrices == matrix
            own = slice(matrix * self.columns, (matrix + 1) * self.columns)
            source = self.source.to_float(own) if self.source.type.bits else self.source.stored(own)
            values[wanted] = source.view(values.dtype).T[columns[wanted]]
        return values.view(np.uint8)
