"""What the launchers share."""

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
SHORT_STEP = 32  # tokens; up to here our own kernels make the products, and a graph can hold them
NULL = np.uint64(0)


def rows_of(node: Node, shape: Shape) -> int:
    return shape.rows if node.selected else shape.tokens


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded_head(node: ops.KVWrite) -> int:
    return round_up(node.head_size, KV_LAYOUT.head_alignment)


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One walk through the launchers."""

    gpu: Gpu
    shape: Shape
    arrays: structs.Step
    state: State
    windowed: Container[ops.KVWrite]
    scratch: Mapping[Hashable, int]  # the address of each node's value, and of each launcher's temporaries

    def at(self, value: Hashable) -> np.uint64:
        return np.uint64(self.scratch[value])

    def cache(self, node: ops.KVWrite) -> structs.Cache:
        layout = node.heads, node.head_size, padded_head(node), node in self.windowed
        return structs.Cache(address_of(self.state[node.name]), *layout)


class Launcher(ABC):
    """Made at load, when it uploads its weights. It allocates nothing later."""

    node: Node  # which says how many rows there are
    temporaries: Mapping[Hashable, int] = MappingProxyType({})  # the bytes of scratch that it needs while it runs

    @abstractmethod
    def launch(self, current: Pass, rows: int) -> None: ...
