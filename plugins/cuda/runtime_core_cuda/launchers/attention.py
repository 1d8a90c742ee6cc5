"""Launches attention. kernels/attention.cuh explains tiles and slices."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

import numpy as np

from runtime_core.graph import ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers.base import BLOCK_TOKENS, Launcher, Pass, ceil_div, padded_head
from runtime_core_cuda.storage import Storage

LARGEST_HEAD = 512
_NEVER = 2**30  # as a window, or as a number of rows
_LARGEST_SLICED_HEAD = 256
_TILE_ROWS = 16
_WARPS = 4
_WIDE_ROWS = _WARPS * _TILE_ROWS
_BLOCKS_PER_PROCESSOR = 2  # as many as the kernels' registers allow
_LEAST_SPARE_BLOCKS = 4


class AttentionKernels(ABC):
    """Queues attention on grids that suit every step of a shape, so a longer sequence needs no new graph.

    The owner writes the settings and the addresses of the operands into `struct`.
    """

    def __init__(self, grid_height: int, partial_floats: int, storage: Storage) -> None:
        self._grid_height = grid_height
        self._spare_blocks = max(_LEAST_SPARE_BLOCKS, _BLOCKS_PER_PROCESSOR * storage.gpu.processors // grid_height)
        self._places = 2 * self._spare_blocks * grid_height  # a tile that is split takes at least one spare block
        self.temporaries: dict[Hashable, int] = {self: 4 * self._places * _TILE_ROWS * partial_floats}
        self.struct = structs.Attention(causal=True, window=_NEVER, wide_rows=_NEVER)

    @abstractmethod
    def launch(self, current: Pass, rows: int) -> None: ...

    def _launch_splits(self, kernel: str, current: Pass, rows: int) -> None:
        """Queue a kernel whose thread blocks each take one split of a tile."""
        struct = self.struct
        struct.partials = current.scratch[self]
        struct.spare_blocks = self._spare_blocks if current.state.context > _WARPS * BLOCK_TOKENS else 0
        # These are two upper bounds on the tiles, however the rows are divided among the sequences.
        with_partial_tiles = (rows * struct.group + (_TILE_ROWS - 1) * current.shape.sequences) // _TILE_ROWS
        one_token_each = rows * ceil_div(struct.group, _TILE_ROWS)
        grid = (min(with_partial_tiles, one_token_each) + struct.spare_blocks, self._grid_height)
        current.gpu.launch(kernel, grid, 32 * _WARPS, struct, current.arrays)


class SlicedKernels(AttentionKernels):
    """kernels/attention.cu and kernels/attention_wide.cu."""

    def __init__(self, kv_heads: int, padded_size: int, storage: Storage) -> None:
        self._slice_size = next(size for size in (128, 96, 64, 32) if padded_size % size == 0)
        slices = kv_heads * padded_size // self._slice_size
        super().__init__(slices, self._slice_size + 2, storage)
        self.struct.arrivals = storage.constant(np.zeros(self._places, np.uint32), key="arrivals")
        # With fewer rows than this, the wide kernel, which splits no context, would leave half of the GPU idle.
        self._wide_rows = _WIDE_ROWS * ceil_div(storage.gpu.processors, 2 * slices)

    def launch(self, current: Pass, rows: int) -> None:
        struct, sequences, all_rows = self.struct, current.shape.sequences, rows * self.struct.group
        # Where sequences are many and short, as in a batch's decode, looking for a long one is not worth a launch.
        struct.wide_rows = self._wide_rows if rows > sequences else _NEVER
        self._launch_splits(f"attend_{self._slice_size}", current, rows)
        if long_sequences := min(sequences, all_rows // struct.wide_rows):
            grid = (all_rows // _WIDE_ROWS + long_sequences, self._grid_height)
            current.gpu.launch(f"attend_wide_{self._slice_size}", grid, 32 * _WARPS, struct, current.arrays)


class DeepKernels(AttentionKernels):
    """kernels/attention_deep.cu."""

    def __init__(self, kernel: str, kv_heads: int, storage: Storage) -> None:
        super().__init__(kv_heads, LARGEST_HEAD + 4, storage)
        self._kernel = kernel

    def launch(self, current: Pass, rows: int) -> None:
        self._launch_splits(self._kernel, current, rows)
        if self.struct.spare_blocks:
            self._launch_splits("merge_deep", current, rows)


class AttentionLauncher(Launcher):
    node: ops.BaseAttention

    def __init__(self, node: ops.BaseAttention, storage: Storage) -> None:
        self.node = node
        kv_heads, padded_size = node.cache.heads, padded_head(node.cache.head_size)
        self._kernels = (
            SlicedKernels(kv_heads, padded_size, storage)
            if padded_size <= _LARGEST_SLICED_HEAD
            else DeepKernels("attend_512", kv_heads, storage)
        )
        self.temporaries = self._kernels.temporaries
        struct = self._kernels.struct
        struct.group = node.heads // kv_heads
        struct.value_size = node.cache.head_size
        struct.window = min(node.window or _NEVER, _NEVER)
        struct.scale = node.scale
        if isinstance(node, ops.Attention):
            struct.causal = node.causal
        if isinstance(node, ops.SinkAttention):
            struct.sinks = storage.vector(node.sinks)

    def launch(self, current: Pass, rows: int) -> None:
        node, struct = self.node, self._kernels.struct
        struct.cache = current.cache(node.cache)
        struct.queries = current.scratch[node.queries]
        struct.out = current.scratch[node]
        if isinstance(node, ops.SpanAttention):
            struct.two_way = current.scratch[node.two_way]
        self._kernels.launch(current, rows)
