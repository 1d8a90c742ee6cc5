"""A graph loaded on an NPU."""

from functools import lru_cache, partial

from runtime_core.backend import Limits, MemoryPool, Program
from runtime_core.graph import Graph, ops
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.ascendcl.tensor import DType
from runtime_core_cann.lowering.attention import cache_names
from runtime_core_cann.lowering.layout import BLOCK_SIZE, KV_LAYOUT
from runtime_core_cann.lowering.operations import lower
from runtime_core_cann.lowering.weights import Weights

_PLANS_KEPT = 8  # recent plans are kept on the host, so that uncaptured steps are not lowered every time


class CannProgram(Program):
    """A graph's weights on the device. `plan(layout, blocks, window_blocks)` lowers it, and caches recent plans."""

    block_size = BLOCK_SIZE

    def __init__(self, graph: Graph, limits: Limits, stream: Stream, pool: MemoryPool, half: DType) -> None:
        self.graph = graph
        self.stream = stream
        self.pool = pool
        self.limits = Limits(tokens=limits.tokens, sequences=min(limits.sequences, limits.tokens))
        self.block_bytes = {
            name: KV_LAYOUT.block_bytes(node) // 2  # keys and values have a buffer each
            for node in graph.find(ops.KVWrite)
            for name in cache_names(node)
        }
        self.windowed = [name for node in graph.windows for name in cache_names(node)]
        self._weights = Weights(graph, stream, pool, half)
        self.nbytes = self._weights.nbytes
        self.plan = lru_cache(_PLANS_KEPT)(partial(lower, graph, self._weights))

    def close(self) -> None:
        self.plan.cache_clear()
        self._weights.close()
