"""Launches a projection: as one kernel in a short step, and through cuBLAS in a long one.

kernels/product.cuh explains pairs, sides and endings.
"""

from collections.abc import Hashable

import numpy as np

from runtime_core.backend import Product, Projection, round_up
from runtime_core.graph import ops
from runtime_core_cuda import packing, structs
from runtime_core_cuda.launchers.base import NULL, SHORT_STEP, Launcher, Pass, ceil_div
from runtime_core_cuda.launchers.operations import threads_for
from runtime_core_cuda.storage import Storage

_TILE = 8  # a thread block takes this many tokens and this many pairs of rows
_WARPS_PER_PROCESSOR = 16  # as many as the kernel's registers allow
_SLAB_WEIGHTS = 2**26  # for cuBLAS, a matrix is dequantised in slabs of about this many weights
_PLAIN, _ROTATION, _SILU_GATE, _GELU_GATE = range(4)
_ROWS, _KEYS, _VALUES = range(3)


class ProjectionLauncher(Launcher):
    """Launches a projection that has at most `structs.MOST_PRODUCTS` products."""

    def __init__(self, projection: Projection, storage: Storage, most_tokens: int) -> None:
        self.node = projection.source
        self._products = projection.products
        self._columns = packing.padded_columns(self._products[0].linear.weight)
        self._struct = structs.Projection(columns=self.node.width, stride=round_up(self.node.width, 8))
        if projection.norm:
            self._struct.gain = storage.vector(projection.norm.gain)
            self._struct.epsilon = projection.norm.epsilon
        self._tiles = 0
        for index, product in enumerate(self._products):
            self._struct.products[index] = _describe_product(product, storage, self._tiles)
            self._struct.count = index + 1
            self._tiles += ceil_div(self._struct.products[index].pairs, _TILE)
        # A matrix of few tiles needs many warps on each, to keep enough reads in flight.
        wanted_warps = _WARPS_PER_PROCESSOR * storage.gpu.processors // self._tiles
        warps = 16 if wanted_warps >= 16 else 8 if wanted_warps >= 8 else 4
        self._warps = min(warps, self._columns // packing.CHUNK_COLUMNS)  # each warp needs a chunk of columns
        self.temporaries = self._temporary_bytes(most_tokens)
        self._addressed_state: object = None

    def launch(self, current: Pass, rows: int) -> None:
        if self._addressed_state is not current.state:
            self._set_addresses(current)
        if self._struct.stride != self.node.width:  # pad the rows, since the kernels read them in aligned runs
            arguments = (current.at(self.node), self.node.width, NULL, 0, NULL, current.at((self, "aligned")))
            current.gpu.launch("join_rows", (rows,), threads_for(self.node.width), *arguments, self._struct.stride)
        if rows <= SHORT_STEP:
            grid = (self._tiles * ceil_div(rows, _TILE),)
            current.gpu.launch("project", grid, 32 * self._warps, self._struct, current.arrays, rows)
        else:
            self._launch_with_cublas(current, rows)

    def _launch_with_cublas(self, current: Pass, tokens: int) -> None:
        float16_source = current.at((self, "float16"))
        unfinished_pairs = 0
        current.gpu.launch("narrow_source", (tokens,), threads_for(self._columns), self._struct, float16_source)
        for described in self._struct.products[: len(self._products)]:
            # Only a gated product, whose span is 0, has two different matrices.
            sides = (described.upper,) if described.span else (described.upper, described.lower)
            for side in sides:
                self._cublas_product(current, tokens, side.matrix, side.computed or described.out, described.width)
            unfinished_pairs = max(unfinished_pairs, described.pairs if described.upper.computed else 0)
        if unfinished_pairs:
            threads = threads_for(unfinished_pairs)
            grid = (tokens, ceil_div(unfinished_pairs, threads), len(self._products))
            current.gpu.launch("finish_products", grid, threads, self._struct, current.arrays)

    def _cublas_product(self, current: Pass, tokens: int, matrix: structs.Matrix, out: int, width: int) -> None:
        quantised = matrix.bits != 16
        lanes = 4 * matrix.chunks
        rows_at_once = self._slab_rows(width) if quantised else width
        for first in range(0, width, rows_at_once):
            rows = min(rows_at_once, width - first)
            weights = current.scratch[self, "slab"] if quantised else matrix.low
            if quantised:
                grid = (rows, ceil_div(lanes, 128))
                current.gpu.launch("dequantise", grid, threads_for(lanes, 128), matrix, first, np.uint64(weights))
            sizes = {"tokens": tokens, "rows": rows, "columns": self._columns, "stride": width}
            current.gpu.multiply(current.scratch[self, "float16"], weights, out + 4 * first, **sizes)

    def _slab_rows(self, width: int) -> int:
        return min(width, round_up(ceil_div(_SLAB_WEIGHTS, self._columns), 128))

    def _temporary_bytes(self, tokens: int) -> dict[Hashable, int]:
        sizes: dict[Hashable, int] = {(self, "float16"): 2 * tokens * self._columns}
        if self._struct.stride != self.node.width:
            sizes[self, "aligned"] = 4 * tokens * self._struct.stride
        for product in self._products:
            needs_epilogue = product.result is not product.linear or product.linear.bias or product.cache
            for linear in filter(None, (product.gate, product.linear)):
                if needs_epilogue:  # otherwise cuBLAS writes straight to the result
                    sizes[self, linear] = 4 * tokens * linear.width
                if linear.weight.type.bits:
                    slab = 2 * self._slab_rows(linear.width) * self._columns
                    sizes[self, "slab"] = max(slab, sizes.get((self, "slab"), 0))
        return sizes

    def _set_addresses(self, current: Pass) -> None:
        """Write the addresses of scratch and KV into the kernel's struct."""
        scratch = current.scratch
        self._struct.source = scratch.get((self, "aligned"), scratch[self.node])
        for product, described in zip(self._products, self._struct.products, strict=False):
            described.upper.computed = scratch.get((self, product.gate or product.linear), 0)
            described.lower.computed = scratch.get((self, product.linear), 0)
            described.residual = scratch.get(product.residual, 0)
            if product.cache:
                described.cache = current.cache(product.cache)
            else:
                described.out = scratch[product.result]
        self._addressed_state = current.state


def _describe_product(product: Product, storage: Storage, first_tile: int) -> structs.Product:
    """Upload a product's weights and build its struct, complete but for the addresses of scratch and KV."""
    linears = (product.gate or product.linear, product.linear)
    width = product.linear.width
    sides = [structs.Side(storage.matrix(linear.weight), storage.vector(linear.bias)) for linear in linears]
    described = structs.Product(*sides, width=width, first_tile=first_tile)
    if product.gate:
        ending = _SILU_GATE if isinstance(product.activation, ops.SiLU) else _GELU_GATE
        described.ending = ending
        described.span = 0
        described.pairs = width
    elif product.rope:
        described.ending = _ROTATION
        described.span = product.rope.head_size // 2
        described.pairs = width // 2
        described.frequencies = storage.constant(product.rope.frequencies.astype(np.float32))
    else:
        described.ending = _PLAIN
        described.span = _TILE
        described.pairs = round_up(width, 2 * _TILE) // 2
    if product.cache:
        described.target = _KEYS if product.result is product.cache.keys else _VALUES
    else:
        described.target = _ROWS
    return described
