"""The hooks of a device with dynamic shapes."""

from runtime_core import backend
from runtime_core.backend import Limits, MemoryPool, Reuse, State, hookimpl
from runtime_core.graph import Graph, Node, ops
from runtime_core_openvino import lowering
from runtime_core_openvino.device import OpenVINODevice
from runtime_core_openvino.dynamic.attention import RestoredAttention
from runtime_core_openvino.dynamic.memory import HostTensors, RemoteTensors
from runtime_core_openvino.dynamic.program import DynamicProgram, InferRequest
from runtime_core_openvino.exported.reader import ExportedModel, ExportedState
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.vendor import ov


class DynamicDevice(OpenVINODevice):
    """An open CPU or GPU. New KV buffers or a new context size need only a rebind, and never a compile."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware)
        self._on_gpu = hardware.family == "GPU"
        self._tensors = RemoteTensors(hardware) if self._on_gpu else HostTensors()
        self._pool = MemoryPool(self._tensors.allocator)
        if hardware.family == "CPU":
            hardware.core.add_extension(ov.OpExtension(RestoredAttention))

    @hookimpl
    def supports(self, node: Node) -> bool:
        if isinstance(node, ops.BaseAttention) and self._on_gpu and node.cache.head_size % 16:
            return False
        # Attention that is not causal needs token types, which the GPU's kernels ignore once there are past tokens.
        if isinstance(node, ops.Attention) and self._on_gpu and not node.causal:
            return False
        return isinstance(node, ExportedModel | ExportedState) or lowering.supports(node, self._hardware)

    @hookimpl
    def memory_pool(self) -> MemoryPool:
        return self._pool

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> DynamicProgram:
        return DynamicProgram(graph, limits, self._hardware, self._pool, self._tensors.tensor)

    @hookimpl
    def graph_key(self) -> str:
        return "dynamic"

    @hookimpl
    def check_reuse(self, executable: InferRequest, state: State) -> Reuse:
        return backend.rebind_if_changed(executable, state)

    @hookimpl
    def compile_graph(self, program: DynamicProgram, state: State) -> InferRequest:
        return InferRequest(program, state)
