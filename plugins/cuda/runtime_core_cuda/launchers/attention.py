"""Launches kernels/attention.cu, whose header explains tiles, slices and splits."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import BLOCK_TOKENS, Launcher, Pass, ceil_div, padded_head
from runtime_core_cuda.storage import Storage

LARGEST_HEAD = 512
_TILE_ROWS = 16
_WARPS = 4
_BLOCKS_PER_PROCESSOR = 2  # as many as the kernel's registers allow
_MOST_SPLITS = 32
_NO_WINDOW = 2**30


class AttentionLauncher(Launcher):
    node: ops.Attention

    def __init__(self, node: ops.Attention, storage: Storage) -> None:
        self.node = node
        self._group = node.heads // node.cache.heads
        self._slice_size = next(size for size in (128, 96, 64, 32) if padded_head(node.cache) % size == 0)
        self._blocks_to_fill_gpu = _BLOCKS_PER_PROCESSOR * storage.gpu.processors
        self._arrivals = storage.constant(np.zeros(self._blocks_to_fill_gpu, np.uint32), key="arrivals")
        self.temporaries = {self: 4 * self._blocks_to_fill_gpu * _TILE_ROWS * (self._slice_size + 2)}

    def launch(self, current: Pass, rows: int) -> None:
        """Queue attention on a grid that suits every step of this shape, so a longer sequence needs no new graph."""
        node = self.node
        group = self._group
        window = min(self.node.window or _NO_WINDOW, _NO_WINDOW)
        # These are two upper bounds on the tiles, however the rows are divided among the sequences.
        with_partial_tiles = (rows * group + (_TILE_ROWS - 1) * current.shape.sequences) // _TILE_ROWS
        one_token_each = rows * ceil_div(group, _TILE_ROWS)
        tiles = min(with_partial_tiles, one_token_each)
        heads = node.cache.heads * padded_head(node.cache) // self._slice_size
        useful_splits = ceil_div(min(current.state.context, window), _WARPS * BLOCK_TOKENS)
        splits = max(1, min(self._blocks_to_fill_gpu // (tiles * heads), useful_splits, _MOST_SPLITS))
        addresses = [current.scratch[value] for value in (node.queries, node, self)]
        attention = structs.Attention(
            current.cache(node.cache), *addresses, self._arrivals, group, node.causal, window, node.scale
        )
        current.gpu.launch(f"attend_{self._slice_size}", (tiles, heads, splits), 32 * _WARPS, attention, current.arrays)
