"""Describes products to kernels/project.cu and kernels/project_wide.cu, and launches those.

kernels/product.cuh explains pairs, sides and endings.
"""

from collections.abc import Hashable

import numpy as np

from runtime_core.backend import round_up
from runtime_core_cuda import packing, structs
from runtime_core_cuda.launchers.base import Pass, ceil_div, threads_for
from runtime_core_cuda.storage import Storage

NARROW_GROUP, WIDE_GROUP = 8, 64  # the rows that a thread block of each kernel takes
MOST_NARROW_ROWS = 16  # beyond this, the narrow kernel would read more bytes of its source than of 16-bit weights
PLAIN, ROTATION, SILU_GATE, GELU_GATE, CLAMPED_GATE, SQUARED_RELU = range(6)
KEYS, VALUES = 1, 2  # targets; the default is the result's rows
_TILE_PAIRS = 8
_WIDE_WARPS = 4  # each of which takes a tile
_WARPS_PER_PROCESSOR = 16  # as many as the narrow kernel's registers allow
_SHARED_BYTES, _SHARED_BYTES_PER_WARP = 608, 2560  # of `Inputs` in project.cu
_WIDE_BLOCKS_PER_PROCESSOR = 3  # as many as the wide kernel's registers allow
_PARTIAL_BYTES = 4 * WIDE_GROUP * 2 * _TILE_PAIRS * _WIDE_WARPS  # the sums of one of its thread blocks
_MOST_SPLITS = 8


def plain(side: structs.Side, width: int, ending: int = PLAIN) -> structs.Product:
    pairs = round_up(width, 2 * _TILE_PAIRS) // 2
    return structs.Product(side, side, ending=ending, width=width, pairs=pairs, span=_TILE_PAIRS)


def gated(gate: structs.Side, up: structs.Side, width: int, ending: int) -> structs.Product:
    return structs.Product(gate, up, ending=ending, width=width, pairs=width, span=0)


class Products:
    """Up to `structs.MOST_PRODUCTS` products of one source. The owner writes their addresses into `struct`."""

    def __init__(self, products: list[structs.Product], columns: int, storage: Storage) -> None:
        self._blocks_to_fill_gpu = _WIDE_BLOCKS_PER_PROCESSOR * storage.gpu.processors
        self._arrivals = np.uint64(storage.constant(np.zeros(self._blocks_to_fill_gpu, np.uint32), key="arrivals"))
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
        shared_bytes = _SHARED_BYTES + warps * _SHARED_BYTES_PER_WARP
        arguments = (self.struct, current.arrays, groups)
        current.gpu.launch("project", (self._tiles * groups,), 32 * warps, *arguments, shared_bytes=shared_bytes)

    def temporaries(self, source_rows: int) -> dict[Hashable, int]:
        """The scratch that `launch_wide` and `narrow_source` need."""
        splits = self._splits(self._tiles // _WIDE_WARPS)
        partials = self._blocks_to_fill_gpu * _PARTIAL_BYTES if splits > 1 else 0
        return {(self, "narrow"): 2 * source_rows * self.padded_columns, (self, "partials"): partials}

    def launch_wide(self, current: Pass, groups: int, source_rows: int) -> None:
        source = self.narrow_source(current, source_rows)
        blocks = self._tiles // _WIDE_WARPS * groups
        arguments = (self.struct, current.arrays, groups, source, current.at((self, "partials")), self._arrivals)
        current.gpu.launch("project_wide", (blocks, self._splits(blocks)), 32 * _WIDE_WARPS, *arguments)

    def narrow_source(self, current: Pass, rows: int) -> np.uint64:
        """Write the source in 16 bits, with `padded_columns` in each row, and return its address."""
        out = current.at((self, "narrow"))
        current.gpu.launch("narrow_source", (rows,), threads_for(self.padded_columns // 2), self.struct, out)
        return out

    def _splits(self, blocks: int) -> int:
        with_two_chunks_each = self.padded_columns // (2 * packing.CHUNK_COLUMNS)
        return max(1, min(self._blocks_to_fill_gpu // blocks, with_two_chunks_each, _MOST_SPLITS))
