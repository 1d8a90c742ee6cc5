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
)
from runtime_core.errors import format_bytes
from runtime_core.graph import Graph, Node, Step
from runtime_core_cann import ggml_variables
from runtime_core_cann.ascendcl.prototypes import OPERATORS
from runtime_core_cann.ascendcl.pyacl import choose_binding
from runtime_core_cann.ascendcl.status import OutOfStreams
from runtime_core_cann.ascendcl.stream import Stream
from runtime_core_cann.executables import Captured, Eager
from runtime_core_cann.lowering import operations
from runtime_core_cann.lowering.layout import KV_LAYOUT, Layout, extent
from runtime_core_cann.lowering.target import Target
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
        self._target = Target.of(binding)
        self._missing_operators = {name for name in OPERATORS if not binding.has_operator(name)}
        self._announced_operators: set[str] = set()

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
        if not operations.can_lower(node):
            return False
        missing = self._missing_operators & {call.operator for call in operations.sample_calls(node, self._target)}
        for name in sorted(missing - self._announced_operators):
            log.warning("this CANN toolkit lacks aclnn%s, which %s needs; upgrade its operator package", name, node)
        self._announced_operators |= missing
        return not missing

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        """Constants are left out, since the layers share them."""
        if not operations.can_lower(node):
            return sum(weight.nbytes for weight in node.weights)
        return sum(each.nbytes for each in operations.residents(node, self._target) if each.weights)

    @hookimpl
    def kv_layout(self) -> KVLayout:
        return KV_LAYOUT

    @hookimpl
    def buffer_id(self, buffer: Buffer) -> int:
        return buffer.serial

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> CannProgram:
        target = self._target.for_model(graph, self._precision, limits.tentative)
        log.info("cann:%d computes in %s, and attends with %s", self._stream.device, target.half.name, target.attention)
        return CannProgram(graph, limits, self._stream, self._pool, target)

    @hookimpl
    def graph_key(self, program: CannProgram, step: Step) -> Layout | None:
        return Layout.padded(step, program.limits)

    @hookimpl
    def check_reuse(self, executable: Eager, state: State) -> Reuse:
        if extent(state) > executable.extent:
            return Reuse(verdict=Verdict.REBUILD, reason=f"a KV buffer outgrew {format_bytes(executable.extent)}")
        return rebuild_if_moved(executable, state)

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
