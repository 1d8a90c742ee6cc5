"""The hooks of a device with static shapes."""

from runtime_core import backend
from runtime_core.backend import Limits, MemoryPool, Reuse, State, Verdict, hookimpl
from runtime_core.graph import Graph, Node, Step
from runtime_core_openvino import lowering
from runtime_core_openvino.device import OpenVINODevice
from runtime_core_openvino.static.program import Shape, StaticModel, StaticProgram


class StaticDevice(OpenVINODevice):
    """An open NPU, or the CPU with `shapes=static`. New KV buffers need a rebind, and a new context size a compile."""

    @hookimpl
    def supports(self, node: Node) -> bool:
        return lowering.supports(node, self._hardware)

    @hookimpl
    def memory_pool(self) -> MemoryPool:
        return MemoryPool(backend.host_allocator())

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> StaticProgram:
        return StaticProgram(graph, limits, self._hardware)

    @hookimpl
    def graph_key(self, program: StaticProgram, step: Step) -> Shape:
        return program.shape_for(step)

    @hookimpl
    def check_reuse(self, executable: StaticModel, state: State) -> Reuse:
        if executable.state.context != state.context:
            reason = f"the context went from {executable.state.context} to {state.context}"
            return Reuse(verdict=Verdict.REBUILD, reason=reason)
        return backend.rebind_if_changed(executable, state)

    @hookimpl
    def compile_graph(self, program: StaticProgram, step: Step, state: State) -> StaticModel:
        return StaticModel(program, program.shape_for(step), state)
