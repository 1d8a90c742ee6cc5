"""The base class of the launchers, and the constants and helpers that they share."""

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from runtime_core.backend import KVLayout, Shape, State, round_up
from runtime_core.graph import Node, ops
from runtime_core_cuda import structs
from runtime_core_cuda.vendor.gpu import Gpu
from runtime_core_cuda.vendor.memory import address_of

BLOCK_TOKENS = 32
KV_LAYOUT = KVLayout(block_size=BLOCK_TOKENS, value_bytes=2, head_alignment=32, frees_old_blocks=True)
NULL = np.uint64(0)


def rows_of(node: Node, shape: Shape) -> int:
    return shape.rows if node.selected else shape.tokens


def threads_for(items: int, most: int = 256) -> int:
    """The size of a thread block for that many items: whole warps, up to `most` threads."""
    return min(most, round_up(items, 32))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded_head(size: int) -> int:
    return round_up(size, KV_LAYOUT.head_alignment)


@dataclass(frozen=True, kw_only=True)
class Pass:
    """What the launchers need to queue one forward pass: the step's shape, and where its arrays, KV and scratch lie."""

    gpu: Gpu
    shape: Shape
    is_long_prefill: bool  # such a step is never captured, so it may use cuBLAS, which CuPy refuses in a capture
    arrays: structs.Step
    state: State
    windowed: Container[Node]
    scratch: Mapping[Hashable, int]  # the address of each node's value, and of each launcher's temporaries

    def at(self, value: Hashable) -> np.uint64:
        """The value's address in scratch, typed as a kernel argument."""
        return np.uint64(self.scratch[value])

    def real_rows(self, node: Node) -> int:
        """The address of the number of a node's rows that are not padding."""
        return int(self.arrays.row_count if node.selected else self.arrays.token_count)

    def cache(self, node: ops.KVWrite | ops.LatentAttention) -> structs.Cache:
        heads, size = (node.heads, node.head_size) if isinstance(node, ops.KVWrite) else (1, node.cached_width)
        return structs.Cache(address_of(self.state[node.name]), heads, size, padded_head(size), node in self.windowed)


class Launcher(ABC):
    """Queues the kernels of one node or projection. It uploads its weights when created, and never allocates later."""

    node: Node  # the kernels get as many rows as this node's value has
    temporaries: Mapping[Hashable, int] = MappingProxyType({})  # the bytes of scratch that it needs while it runs

    @abstractmethod
    def launch(self, current: Pass, rows: int) -> None: ...
