"""The hooks of an opened GPU."""

from collections.abc import Hashable

from runtime_core import backend
from runtime_core.backend import (
    Buffer,
    DeviceOptions,
    GraphCache,
    KVLayout,
    Limits,
    MemoryPool,
    Reuse,
    Shape,
    State,
    hookimpl,
)
from runtime_core.graph import Graph, Node, Step, ops
from runtime_core_cuda import packing
from runtime_core_cuda.executables import Captured, Uncaptured
from runtime_core_cuda.launchers.attention import LARGEST_HEAD
from runtime_core_cuda.launchers.base import KV_LAYOUT, SHORT_STEP
from runtime_core_cuda.launchers.operations import OPERATIONS
from runtime_core_cuda.program import CudaProgram
from runtime_core_cuda.storage import matrix_bytes
from runtime_core_cuda.vendor.gpu import Gpu
from runtime_core_cuda.vendor.memory import allocator_for


class CudaDevice:
    def __init__(self, index: int, options: DeviceOptions) -> None:
        self._cache, self._threads = GraphCache(), options.threads
        self._captures = backend.CapturePolicy(self._cache, options)
        self._gpu = Gpu(index)
        self._pool = MemoryPool(allocator_for(self._gpu))

    @hookimpl
    def supports(self, node: Node) -> bool:
        if type(node) is ops.Attention:
            return node.cache.head_size <= LARGEST_HEAD
        return type(node) in (*OPERATIONS, ops.Linear, ops.Input) and all(map(packing.can_pack, node.weights))

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        return sum(sum(matrix_bytes(w).values()) if len(w.shape) > 1 else 4 * w.columns for w in node.weights)

    @hookimpl
    def memory_pool(self) -> MemoryPool:
        return self._pool

    @hookimpl
    def graph_cache(self) -> GraphCache:
        return self._cache

    @hookimpl
    def kv_layout(self) -> KVLayout:
        return KV_LAYOUT

    @hookimpl
    def buffer_id(self, buffer: Buffer) -> int:
        return buffer.serial

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> CudaProgram:
        self._gpu.prepare()
        return CudaProgram(self._gpu, self._pool, graph, limits, self._threads)

    @hookimpl
    def graph_key(self, program: CudaProgram, step: Step) -> Hashable:
        return _bucket(program, step) or "prefill"

    @hookimpl
    def check_reuse(self, executable: Captured, state: State) -> Reuse:
        if executable.frame.staging is not executable.program.staging:
            return Reuse(verdict=backend.Verdict.REBUILD, reason="its input buffers were made for another context")
        return backend.rebuild_if_moved(executable, state)

    @hookimpl
    def compile_graph(self, program: CudaProgram, step: Step, state: State) -> backend.Executable:
        """A short step is padded whether it is captured or not, so that a replay changes no bit of a result."""
        bucket = _bucket(program, step)
        frame = program.frame(bucket or Shape.of(step), state.context)
        captured = bucket and self._captures.attempt((id(program), bucket), lambda: Captured(program, frame, state))
        return captured or Uncaptured(program, frame, state)

    @hookimpl
    def close_device(self) -> None:
        self._gpu.close()


def _bucket(program: CudaProgram, step: Step) -> Shape | None:
    shape = Shape.of(step)
    return shape.bucket(program.limits) if max(shape.tokens, shape.rows) <= SHORT_STEP else None
