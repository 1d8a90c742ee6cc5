"""A graph loaded on an NPU."""

from collections.abc import Iterator
from functools import lru_cache, partial

from runtime_core.backend import Limits, MemoryPool, Program
from runtime_core.graph import Graph, ops
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.lowering.attention import cache_names
from runtime_core_cann.lowering.history import History
from runtime_core_cann.lowering.layout import BLOCK_SIZE, KV_LAYOUT
from runtime_core_cann.lowering.operations import lower
from runtime_core_cann.lowering.padded_step import PaddedStep
from runtime_core_cann.lowering.scan import state_name
from runtime_core_cann.lowering.target import Target
from runtime_core_cann.residents import Residents

_PLANS_KEPT = 8  # recent plans are kept on the host, so that uncaptured steps are not lowered every time


class CannProgram(Program):
    """A graph's weights on the device. `plan(layout, extent)` lowers it, and caches recent plans."""

    block_size = BLOCK_SIZE

    def __init__(self, graph: Graph, limits: Limits, stream: Stream, pool: MemoryPool, target: Target) -> None:
        self.graph = graph
        self.stream = stream
        self.pool = pool
        sequences = min(limits.sequences, limits.tokens)
        self.limits = Limits(tokens=limits.tokens, sequences=sequences, tentative=limits.tentative)
        self.block_bytes = {
            name: KV_LAYOUT.block_bytes(node) // 2  # keys and values have a buffer each
            for node in graph.find(ops.KVWrite)
            for name in cache_names(node)
        }
        self.windowed = {name for node in graph.windows for name in cache_names(node)}
        self.slot_bytes = dict(_slot_bytes(graph, limits.tentative))
        self.residents = Residents(graph, target, stream, pool)
        self.nbytes = self.residents.nbytes
        self.plan = lru_cache(_PLANS_KEPT)(partial(lower, graph, target))

    def stale_bytes(self, padded: PaddedStep) -> Iterator[tuple[str, int, int]]:
        """Yield the buffer, offset and size of what the step would read though it may hold anything, even NaN.

        Attention reads whole blocks, and a new sequence reads its recurrent state from slot 0.
        """
        for windowed in (False, True) if self.windowed else (False,):
            for slots in padded.stale_slots(windowed=windowed):
                for name, nbytes in self.block_bytes.items():
                    if (name in self.windowed) == windowed:
                        yield name, slots.start * nbytes // BLOCK_SIZE, len(slots) * nbytes // BLOCK_SIZE
        if padded.step.recurrence and not padded.step.recurrence.sources.all():
            yield from ((name, 0, nbytes) for name, nbytes in self.slot_bytes.items())

    def close(self) -> None:
        self.plan.cache_clear()
        self.residents.close()


def _slot_bytes(graph: Graph, tentative: int) -> Iterator[tuple[str, int]]:
    for node in graph.find(ops.Recurrent):
        floats = node.state_floats(tentative)
        if isinstance(node, ops.GatedDelta | ops.Mamba2):
            floats -= node.state_floats(0)
            yield state_name(node), 4 * node.state_floats(0)
        if floats:
            yield History(node, tentative).name, 4 * floats
