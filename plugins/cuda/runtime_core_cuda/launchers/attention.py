"""Launches attention. kernels/attention.cuh explains tiles and slices."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import BLOCK_TOKENS, Launcher, Pass, ceil_div, padded_head
from runtime_core_cuda.storage import Storage

LARGEST_HEAD = 512
_LARGEST_WIDE_HEAD = 256
_TILE_ROWS = 16
_WARPS = 4
_WIDE_ROWS = _WARPS * _TILE_ROWS
_BLOCKS_PER_PROCESSOR = 2  # as many as the kernel's registers allow
_LEAST_SPARE_BLOCKS = 4
_NEVER = 2**30  # as a window, or as a number of rows


class AttentionLauncher(Launcher):
    node: ops.Attention

    def __init__(self, node: ops.Attention, storage: Storage) -> None:
        self.node = node
        self._group = node.heads // node.cache.heads
        self._slice_size = next(size for size in (128, 96, 64, 32) if padded_head(node.cache) % size == 0)
        self._slices = node.cache.heads * padded_head(node.cache) // self._slice_size
        self._spare_blocks = max(_LEAST_SPARE_BLOCKS, _BLOCKS_PER_PROCESSOR * storage.gpu.processors // self._slices)
        places = 2 * self._spare_blocks * self._slices  # a tile that is split takes at least one spare block
        self._arrivals = storage.constant(np.zeros(places, np.uint32), key="arrivals")
        self.temporaries = {self: 4 * places * _TILE_ROWS * (self._slice_size + 2)}
        # With fewer rows than this, the wide kernel, which splits no context, would leave half of the GPU idle.
        wide_rows = _WIDE_ROWS * ceil_div(storage.gpu.processors, 2 * self._slices)
        self._wide_rows = wide_rows if padded_head(node.cache) <= _LARGEST_WIDE_HEAD else _NEVER

    def launch(self, current: Pass, rows: int) -> None:
        """Queue attention on grids that suit every step of this shape, so a longer sequence needs no new graph."""
        node, sequences, all_rows = self.node, current.shape.sequences, rows * self._group
        window = min(node.window or _NEVER, _NEVER)
        spare_blocks = self._spare_blocks if current.state.context > _WARPS * BLOCK_TOKENS else 0
        # Where sequences are many and short, as in a batch's decode, looking for a long one is not worth a launch.
        wide_rows = self._wide_rows if rows > sequences else _NEVER
        addresses = [current.scratch[value] for value in (node.queries, node, self)]
        settings = (self._group, node.causal, window, wide_rows, spare_blocks, node.scale)
        arguments = (
            structs.Attention(current.cache(node.cache), *addresses, self._arrivals, *settings),
            current.arrays,
        )
        # These are two upper bounds on the tiles, however the rows are divided among the sequences.
        with_partial_tiles = (all_rows + (_TILE_ROWS - 1) * sequences) // _TILE_ROWS
        one_token_each = rows * ceil_div(self._group, _TILE_ROWS)
        grid = (min(with_partial_tiles, one_token_each) + spare_blocks, self._slices)
        current.gpu.launch(f"attend_{self._slice_size}", grid, 32 * _WARPS, *arguments)
        if long_sequences := min(sequences, all_rows // wide_rows):
            grid = (all_rows // _WIDE_ROWS + long_sequences, self._slices)
            current.gpu.launch(f"attend_wide_{self._slice_size}", grid, 32 * _WARPS, *arguments)
