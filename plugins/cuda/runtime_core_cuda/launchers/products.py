"""Describes products to kernels/project.cu and kernels/project_wide.cu, and launches those.

kernels/product.cuh explains pairs, sides and endings.
"""

import numpy as np

from runtime_core.backend import round_up
from runtime_core_cuda import packing, structs
from runtime_core_cuda.launchers.base import Pass, ceil_div, threads_for

NARROW_GROUP, WIDE_GROUP = 8, 64  # the rows that a thread block of each kernel takes
MOST_NARROW_ROWS = 16  # beyond this, the narrow kernel would read more bytes of its source than of 16-bit weights
PLAIN, ROTATION, SILU_GATE, GELU_GATE = range(4)
KEYS, VALUES = 1, 2  # targets; the default is the result's rows
_TILE_PAIRS = 8
_WIDE_WARPS = 4  # each of which takes a tile
_WARPS_PER_PROCESSOR = 16  # as many as the narrow kernel's registers allow


def plain(side: structs.Side, width: int) -> structs.Product:
    pairs = round_up(width, 2 * _TILE_PAIRS) // 2
    return structs.Product(side, side, ending=PLAIN, width=width, pairs=pairs, span=_TILE_PAIRS)


def gated(gate: structs.Side, up: structs.Side, width: int, *, silu: bool) -> structs.Product:
    return structs.Product(gate, up, ending=SILU_GATE if silu else GELU_GATE, width=width, pairs=width, span=0)


class Products:
    """Up to `structs.MOST_PRODUCTS` products of one source. The owner writes their addresses into `struct`."""

    def __init__(self, products: list[structs.Product], columns: int) -> None:
        self.struct = structs.Projection(columns=columns, stride=round_up(columns, 8), count=len(products))
        self.padded_columns = round_up(columns, packing.CHUNK_COLUMNS)
        self._tiles = 0
        for index, product in enumerate(products):
            product.first_tile = self._tiles
            self.struct.products[index] = product
            self._tiles += round_up(ceil_div(product.pairs, _TILE_PAIRS), _WIDE_WARPS)

    def launch_narrow(self, current: Pass, groups: int) -> None:
        # A matrix of few tiles needs many warps on each, to keep enough reads in flight.
        wanted = _WARPS_PER_PROCESSOR * current.gpu.processors // (self._tiles * groups)
        warps = min(16 if wanted >= 16 else 8 if wanted >= 8 else 4, self.padded_columns // packing.CHUNK_COLUMNS)
        current.gpu.launch("project", (self._tiles * groups,), 32 * warps, self.struct, current.arrays, groups)

    def launch_wide(self, current: Pass, groups: int, source_rows: int, scratch: np.uint64) -> None:
        self.narrow_source(current, source_rows, scratch)
        grid = (self._tiles // _WIDE_WARPS * groups,)
        current.gpu.launch("project_wide", grid, 32 * _WIDE_WARPS, self.struct, current.arrays, groups, scratch)

    def narrow_source(self, current: Pass, rows: int, out: np.uint64) -> None:
        """Write the source in 16 bits, with `padded_columns` in each row."""
        current.gpu.launch("narrow_source", (rows,), threads_for(self.padded_columns // 2), self.struct, out)
