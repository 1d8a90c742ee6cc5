"""Launches latent attention, with its two matrices absorbed into the queries and the result."""

from runtime_core.graph import Weight, ops
from runtime_core_cuda import structs
from runtime_core_cuda.launchers import products
from runtime_core_cuda.launchers.attention import LARGEST_HEAD, DeepKernels
from runtime_core_cuda.launchers.base import Launcher, Pass, ceil_div, threads_for
from runtime_core_cuda.storage import Storage

_LARGEST_CACHED_WIDTH = 576


def fits_kernels(node: ops.LatentAttention) -> bool:
    is_aligned = node.rank % 8 == 0 and node.key_up.columns % 8 == 0
    return is_aligned and node.rank <= LARGEST_HEAD and node.cached_width <= _LARGEST_CACHED_WIDTH


class LatentLauncher(Launcher):
    node: ops.LatentAttention

    def __init__(self, node: ops.LatentAttention, storage: Storage, most_tokens: int) -> None:
        self.node = node
        self._key_up, self._value_up = (_by_head(each, node.heads, storage) for each in (node.key_up, node.value_up))
        self._kernels = DeepKernels("attend_latent", 1, storage)
        struct = self._kernels.struct
        struct.group = node.heads
        struct.value_size = node.rank
        struct.scale = node.scale
        rows = most_tokens * node.heads
        self.temporaries = {
            **{(self, name): 4 * rows * node.rank for name in ("absorbed", "mixed")},
            **self._kernels.temporaries,
            **self._key_up.temporaries(rows),
            **self._value_up.temporaries(rows),
        }

    def launch(self, current: Pass, rows: int) -> None:
        node, struct = self.node, self._kernels.struct
        struct.cache = current.cache(node)
        struct.queries = current.scratch[self, "absorbed"]
        struct.rotated_queries = current.scratch[node.rotated_queries]
        struct.out = current.scratch[self, "mixed"]
        arguments = (current.at(node.latent), current.at(node.rotated_key), node.rank, current.arrays, struct.cache)
        current.gpu.launch("write_latent", (rows,), threads_for(node.cached_width), *arguments)
        self._multiply(self._key_up, current, rows, current.scratch[node.queries], struct.queries)
        self._kernels.launch(current, rows)
        self._multiply(self._value_up, current, rows, struct.out, current.scratch[node])

    def _multiply(self, kernels: products.Products, current: Pass, rows: int, source: int, out: int) -> None:
        heads = self.node.heads
        kernels.struct.rows = structs.Rows(current.real_rows(self.node), sharing=1, heads=heads)
        kernels.struct.source = source
        kernels.struct.products[0].out = out
        if rows <= products.MOST_NARROW_ROWS:
            kernels.launch_narrow(current, heads * ceil_div(rows, products.NARROW_GROUP))
        else:
            kernels.launch_wide(current, heads * ceil_div(rows, products.WIDE_GROUP), rows * heads)


def _by_head(weight: Weight, heads: int, storage: Storage) -> products.Products:
    """The product of each head's values with that head's own rows of the matrix."""
    product = products.plain(structs.Side(storage.matrix(weight)), weight.rows // heads)
    return products.Products([product], weight.columns, storage)
