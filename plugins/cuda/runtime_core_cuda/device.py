"""The hooks that the core calls once a GPU is open."""

from collections.abc import Hashable

import numpy as np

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
from runtime_core.graph import Graph, Node, Step, Weight, ops
from runtime_core_cuda import packing
from runtime_core_cuda.executables import Captured, Uncaptured
from runtime_core_cuda.launchers import latent
from runtime_core_cuda.launchers.attention import LARGEST_HEAD
from runtime_core_cuda.launchers.base import KV_LAYOUT
from runtime_core_cuda.launchers.experts import MOST_EXPERTS
from runtime_core_cuda.launchers.operations import OPERATIONS
from runtime_core_cuda.launchers.recurrent import LARGEST_COLUMN
from runtime_core_cuda.program import CudaProgram
from runtime_core_cuda.storage import matrix_bytes
from runtime_core_cuda.vendor.gpu import Gpu
from runtime_core_cuda.vendor.memory import allocator_for

# A step is captured if it has few tokens, or if it is a batch in which each sequence has few.
_SHORT_STEP, _LARGEST_BATCH, _SHORT_SEQUENCE = 128, 512, 17  # the last is a token and the longest usual draft

_OPERATIONS = (
    *OPERATIONS,
    *(ops.Input, ops.Linear, ops.Attention, ops.SinkAttention, ops.SpanAttention, ops.LatentAttention),
    *(ops.SoftmaxRouter, ops.SigmoidRouter, ops.Experts, ops.ClampedExperts, ops.SquaredReLUExperts),
    *(ops.CausalConv, ops.GatedDelta, ops.Mamba2),
)


class CudaDevice:
    """An open GPU. Short steps whose shape recurs replay a CUDA graph, and all others run kernel by kernel."""

    def __init__(self, index: int, options: DeviceOptions) -> None:
        self._cache = GraphCache(max_entries=backend.Default(256))  # each set of outputs has about 80 shapes
        self._threads = options.threads
        self._capture_policy = backend.CapturePolicy(self._cache, options)
        self._gpu = Gpu(index, dependent_launch=options.choose("dependent_launch", ["on", "off"]) == "on")
        self._pool = MemoryPool(allocator_for(self._gpu))

    @hookimpl
    def supports(self, node: Node) -> bool:
        return type(node) in _OPERATIONS and _fits_kernels(node) and all(map(packing.can_pack, node.weights))

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        match node:
            case ops.BaseExperts():
                matrices = {weight for weights in node.projections for weight in weights}
            case ops.CausalConv():
                matrices = set()
            case _:
                matrices = {weight for weight in node.weights if len(weight.shape) > 1}
        return sum(_device_bytes(weight, is_packed=weight in matrices) for weight in node.weights)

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
        return _padded_shape(program, step) or "prefill"

    @hookimpl
    def check_reuse(self, executable: Captured, state: State) -> Reuse:
        if executable.frame.staging is not executable.program.staging:
            return Reuse(verdict=backend.Verdict.REBUILD, reason="its input buffers were made for another context")
        return backend.rebuild_if_moved(executable, state)

    @hookimpl
    def compile_graph(self, program: CudaProgram, step: Step, state: State) -> backend.Executable:
        """Capture a CUDA graph if the capture policy allows it, or else return an uncaptured executable.

        A short step is padded whether it is captured or not, so that a replay gives the same result to the bit.
        """
        bucket = _padded_shape(program, step)
        frame = program.frame(bucket or Shape.of(step), state.context, is_long_prefill=not bucket)
        captured = bucket and self._capture_policy.attempt(
            (id(program), bucket), lambda: Captured(program, frame, state)
        )
        return captured or Uncaptured(program, frame, state)

    @hookimpl
    def close_device(self) -> None:
        self._gpu.close()


def _fits_kernels(node: Node) -> bool:
    match node:
        case ops.BaseAttention():
            return node.cache.head_size <= LARGEST_HEAD
        case ops.LatentAttention():
            return latent.fits_kernels(node)
        case ops.GatedDelta(key_size=size) | ops.Mamba2(state_size=size):
            return size <= LARGEST_COLUMN
        case ops.SoftmaxRouter() | ops.SigmoidRouter():
            return node.width <= MOST_EXPERTS
        case ops.BaseExperts():
            return node.routing.width <= MOST_EXPERTS and node.width % 8 == 0 and node.hidden_width % 8 == 0
    return True


def _device_bytes(weight: Weight, *, is_packed: bool) -> int:
    """The bytes that a weight takes on the GPU: as a packed matrix, or else in float32."""
    return sum(matrix_bytes(weight).values()) if is_packed else 4 * weight.rows * weight.columns


def _padded_shape(program: CudaProgram, step: Step) -> Shape | None:
    """The shape that a short step is padded to, or None for a long prefill."""
    size = max(len(step.tokens), len(step.rows))
    is_short = size <= _SHORT_STEP or (size <= _LARGEST_BATCH and np.diff(step.starts).max() <= _SHORT_SEQUENCE)
    return Shape.of(step).bucket(program.limits) if is_short else None
