"""A float weight that is rounded to BF16 as its rows are read."""

import numpy as np

from runtime_core.graph import Converted
from runtime_core.graph.quants import Bytes
from runtime_core.graph.weight import ALL_ROWS, Rows


class RoundedToBF16(Converted):
    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        values = self.source.to_float(rows)
        bits = values.view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and a tie to the even one
        return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16).view(np.uint8)
