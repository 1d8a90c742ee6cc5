"""A float weight that is rounded to BF16 as its rows are read."""

import numpy as np

from runtime_core.graph.converted import Converted
from runtime_core.graph.quants import Bytes
from runtime_core.graph.weight import ALL_ROWS, Rows


class RoundedToBF16(Converted):
    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        values = self.source.to_float(rows)
        is_nan = np.isnan(values)
        bits = values.view(np.uint32)  # changed in place, since a new array for each step takes twice as long
        bits += (bits & 0x10000).astype(bool)  # so that a tie goes to the even one
        bits += 0x7FFF
        bits >>= 16
        bits[is_nan] = 0x7FC0
        return bits.astype(np.uint16).view(np.uint8)
