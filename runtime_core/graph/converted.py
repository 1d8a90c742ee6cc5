"""A weight that is converted to another type as its rows are read."""

from dataclasses import dataclass

import numpy as np

from runtime_core.graph.quants import Bytes, WeightType
from runtime_core.graph.quants.encoding import quantise, to_blocks
from runtime_core.graph.weight import ALL_ROWS, Rows, Weight

_WEIGHTS_AT_ONCE = 2**17


@dataclass(frozen=True, eq=False, kw_only=True)
class Converted(Weight):
    """`source` in another type. Floats are quantised. A quantised source keeps its codes, with float16 scales."""

    source: Weight

    @classmethod
    def of(cls, source: Weight, kind: WeightType) -> "Converted":
        return cls(name=source.name, type=kind, shape=source.shape, storage=b"", source=source)

    @property
    def origin(self) -> Weight:
        return self.source.origin

    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        wanted = np.arange(*rows.indices(self.rows)) if isinstance(rows, slice) else rows
        blocks = np.empty((len(wanted), self.type.row_bytes(self.columns)), np.uint8)
        source = self.source
        at_once = max(1, _WEIGHTS_AT_ONCE // self.columns)
        for start in range(0, len(wanted), at_once):
            some = wanted[start : start + at_once]
            groups = source.unpack(some) if source.type.bits else quantise(source.to_float(some), self.type)
            blocks[start : start + at_once] = to_blocks(groups, self.type)
        return blocks

    def release_pages(self) -> None:
        self.source.release_pages()
