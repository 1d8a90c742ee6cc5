"""The hooks that the core calls once an NPU is open."""

import logging
from functools import partial

from runtime_core.backend import (
    Buffer,
    CapturePolicy,
    DeviceOptions,
    Executable,
    GraphCache,
    KVLayout,
    Limits,
    MemoryPool,
    Reuse,
    State,
    Verdict,
    hookimpl,
    rebuild_if_moved,
    what_grew,
)
from runtime_core.graph import Graph, Node, Step
from runtime_core_cann import ggml_variables
from runtime_core_cann.ascendcl.pyacl import choose_binding
from runtime_core_cann.ascendcl.status import OutOfStreams
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.executables import Captured, Eager
from runtime_core_cann.lowering import operations, weights
from runtime_core_cann.lowering.layout import KV_LAYOUT, Layout
from runtime_core_cann.memory import best_allocator
from runtime_core_cann.program import CannProgram

log = logging.getLogger("runtime_core.cann")


class CannDevice:
    """An open NPU. Steps whose layout recurs replay a captured graph, and all others run operator by operator."""

    def __init__(self, index: int, options: DeviceOptions) -> None:
        self._precision = options.choose("precision", ["auto", "f16", "bf16"])
        entries = ggml_variables.graph_cache_entries()
        self._cache = GraphCache(max_entries=entries) if entries else GraphCache()
        self._capture_policy = CapturePolicy(self._cache, options)
        binding, _ = choose_binding(options.choose("binding", ["auto", "pyacl", "ctypes"]))
        self._stream = Stream(binding, index)

    @hookimpl
    def memory_pool(self) -> MemoryPool:
        self._pool = MemoryPool(best_allocator(self._stream))
        if (wanted := ggml_variables.pool()) in self._pool.strategies:
            self._pool.switch(wanted)
        elif wanted:
            log.warning("cann:%d has no virtual memory, so GGML_CANN_MEM_POOL is ignored", self._stream.device)
        return self._pool

    @hookimpl
    def graph_cache(self) -> GraphCache:
        return self._cache

    @hookimpl
    def supports(self, node: Node) -> bool:
        return operations.supports(node)

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        return weights.memory_needed(node)

    @hookimpl
    def kv_layout(self) -> KVLayout:
        return KV_LAYOUT

    @hookimpl
    def buffer_id(self, buffer: Buffer) -> int:
        return buffer.serial

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> CannProgram:
        return CannProgram(graph, limits, self._stream, self._pool, weights.half_type(graph, self._precision))

    @hookimpl
    def graph_key(self, program: CannProgram, step: Step) -> Layout | None:
        return Layout.padded(step, program.limits)

    @hookimpl
    def check_reuse(self, executable: Executable, state: State) -> Reuse:
        reuse = rebuild_if_moved(executable, state)
        growth = what_grew(executable.state, state)
        if reuse.verdict is Verdict.REUSE and growth:  # a capture holds KV's size as well as its address
            return Reuse(verdict=Verdict.REBUILD, reason=growth)
        return reuse

    @hookimpl
    def compile_graph(self, program: CannProgram, step: Step, state: State) -> Executable:
        captured = None
        if layout := Layout.padded(step, program.limits):
            captured = self._capture_policy.attempt(
                (id(program), layout), partial(self._capture, program, layout, state, step)
            )
        return captured or Eager(program, Layout.exact(step), state)

    @hookimpl
    def close_device(self) -> None:
        self._stream.close()

    def _capture(self, program: CannProgram, layout: Layout, state: State, step: Step) -> Captured:
        """Capture a graph. If the device is out of streams, empty the graph cache, lower its bound and try again."""
        try:
            return Captured(program, layout, state, step)
        except OutOfStreams:
            if not (entries := self._cache.stats()["entries"]):
                raise
        bound = max(1, entries - 1)  # one less, since a new graph is captured before an old one is evicted
        if bound < self._cache.max_entries:
            self._cache.max_entries = bound
            log.warning("CANN ran out of streams, so the graph cache now holds at most %d", bound)
        self._cache.evict_all("the device ran out of streams")
        return Captured(program, layout, state, step)
