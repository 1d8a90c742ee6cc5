"""Launches a projection: by our own kernels, or for a long prefill of 16-bit weights through cuBLAS."""

from collections.abc import Hashable

import numpy as np

from runtime_core.backend import Product, Projection
from runtime_core.graph import ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers import products
from runtime_core_cuda.launchers.base import NULL, Launcher, Pass, ceil_div, threads_for
from runtime_core_cuda.storage import Storage


class ProjectionLauncher(Launcher):
    """Its projection has at most `structs.MOST_PRODUCTS` products, and all or none of them are in bfloat16."""

    def __init__(self, projection: Projection, storage: Storage, most_tokens: int) -> None:
        self.node = projection.source
        self._products = projection.products
        self._kernels = products.Products(
            [_described(each, storage) for each in self._products], self.node.width, storage
        )
        self._struct = self._kernels.struct
        if projection.norm:
            self._struct.gain = storage.vector(projection.norm.gain)
            self._struct.epsilon = projection.norm.epsilon
        self._suits_cublas = not any(product.linear.weight.type.bits for product in self._products)
        self.temporaries = self._temporary_bytes(most_tokens)
        self._addressed_state: object = None
        self._addressed_scratch: object = None

    def launch(self, current: Pass, rows: int) -> None:
        if self._addressed_state is not current.state or self._addressed_scratch is not current.scratch:
            self._set_addresses(current)
        self._struct.rows = structs.Rows(current.real_rows(self.node), sharing=1, heads=1)
        if self._struct.stride != self.node.width:  # pad the rows, since the kernels read them in aligned runs
            arguments = (current.at(self.node), self.node.width, NULL, 0, NULL, current.at((self, "aligned")))
            current.gpu.launch("join_rows", (rows,), threads_for(self.node.width), *arguments, self._struct.stride)
        if rows <= products.MOST_NARROW_ROWS:
            self._kernels.launch_narrow(current, ceil_div(rows, products.NARROW_GROUP))
        elif self._suits_cublas and current.is_long_prefill:
            self._launch_with_cublas(current, rows)
        else:
            self._kernels.launch_wide(current, ceil_div(rows, products.WIDE_GROUP), rows)

    def _launch_with_cublas(self, current: Pass, tokens: int) -> None:
        source = int(self._kernels.narrow_source(current, tokens))
        unfinished_pairs = 0
        for described in self._struct.products[: len(self._products)]:
            # Only a gated product, whose span is 0, has two different matrices.
            for side in (described.upper,) if described.span else (described.upper, described.lower):
                addresses = (source, side.matrix.low, side.computed or described.out)
                sizes = {"tokens": tokens, "rows": described.width, "columns": self._kernels.padded_columns}
                current.gpu.multiply(*addresses, **sizes, bfloat=side.matrix.bfloat)
            unfinished_pairs = max(unfinished_pairs, described.pairs if described.upper.computed else 0)
        if unfinished_pairs:
            threads = threads_for(unfinished_pairs)
            grid = (tokens, ceil_div(unfinished_pairs, threads), len(self._products))
            current.gpu.launch("finish_products", grid, threads, self._struct, current.arrays)

    def _temporary_bytes(self, tokens: int) -> dict[Hashable, int]:
        sizes = self._kernels.temporaries(tokens)
        if self._struct.stride != self.node.width:
            sizes[self, "aligned"] = 4 * tokens * self._struct.stride
        for product in self._products if self._suits_cublas else ():
            # Without an epilogue, cuBLAS writes straight to the result.
            if product.result is not product.linear or product.linear.bias or product.cache:
                sizes |= {(self, each): 4 * tokens * each.width for each in (product.gate, product.linear) if each}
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
        self._addressed_scratch = scratch


def _described(product: Product, storage: Storage) -> structs.Product:
    """Upload a product's weights and build its struct, complete but for the addresses of scratch and KV."""
    linears = (product.gate or product.linear, product.linear)
    upper, lower = (structs.Side(storage.matrix(linear.weight), storage.vector(linear.bias)) for linear in linears)
    width = product.linear.width
    if product.gate:
        ending = products.SILU_GATE if isinstance(product.activation, ops.SiLU) else products.GELU_GATE
        described = products.gated(upper, lower, width, ending)
    elif product.rope:
        described = structs.Product(upper, lower, ending=products.ROTATION, width=width, pairs=width // 2)
        described.span = product.rope.head_size // 2
        described.frequencies = storage.constant(product.rope.frequencies.astype(np.float32))
    else:
        described = products.plain(upper, width)
    if product.cache:
        described.target = products.KEYS if product.result is product.cache.keys else products.VALUES
    return described
