"""One compiled model for every length of step, and the infer request that runs it."""

from collections.abc import Callable
from typing import Any

from runtime_core import backend
from runtime_core.backend import Buffer, Limits, MemoryPool, State
from runtime_core.graph import Graph, Outputs, Step
from runtime_core_openvino.compiler import CompiledModel, Compiler
from runtime_core_openvino.dynamic.attention import (
    CACHE_PREFIXES,
    PagedAttention,
    cache_names,
    sequence_inputs,
    step_limits,
)
from runtime_core_openvino.dynamic.memory import Layout
from runtime_core_openvino.exported.paging import PagedExport
from runtime_core_openvino.exported.reader import ExportedModel
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.host_share import HostShare
from runtime_core_openvino.lowering import Lowering
from runtime_core_openvino.vendor import infer, reports_memory


class DynamicProgram(backend.Program):
    """A graph compiled once for steps of any length. Loading also runs it, so that no request pays for repacking."""

    block_layouts: dict[str, Layout]

    @reports_memory
    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        hardware: Hardware,
        pool: MemoryPool,
        tensor: Callable[[Buffer, Layout], Any],
    ) -> None:
        self.limits = step_limits(graph, limits)
        self.block_size = hardware.block_size
        self.host = HostShare(graph)
        self.tensor = tensor
        self.windowed = [
            name for node, names in cache_names(graph).items() if node.cache in graph.windows for name in names
        ]

        def lower() -> Lowering | PagedExport:
            if exported := graph.find(ExportedModel):
                return PagedExport(exported[0], self.host.results, hardware)
            return Lowering(graph, hardware, PagedAttention(graph))

        self.compiled = CompiledModel(Compiler(graph, hardware), "dynamic", lower)
        self.nbytes = self.compiled.nbytes
        self.block_layouts = {
            port.any_name: Layout(port.element_type, tuple(size.get_length() for size in list(port.partial_shape)[1:]))
            for port in self.compiled.model.inputs
            if port.any_name.startswith(CACHE_PREFIXES)
        }
        self.block_bytes = {name: layout.nbytes for name, layout in self.block_layouts.items()}
        self._warm_up(graph, pool)

    def close(self) -> None:
        self.compiled.close()

    def _warm_up(self, graph: Graph, pool: MemoryPool) -> None:
        buffers: dict[str, Buffer] = {}
        try:
            for name, layout in self.block_layouts.items():
                buffers[name] = pool.allocate(layout.nbytes, layout=layout)
            with self.compiled.warming_up():
                request = InferRequest(self, State(buffers=buffers, buffer_ids=(), blocks=1, context=self.block_size))
                for count in (1, 8):  # OpenVINO repacks float weights again for a step of several tokens
                    request.run(Step.padding(graph, count))
                request.close()
        finally:
            for buffer in buffers.values():
                pool.free(buffer)


class InferRequest(backend.Executable):
    """An OpenVINO infer request of the program's compiled model, bound to KV buffers."""

    def __init__(self, program: DynamicProgram, state: State) -> None:
        self._program = program
        self._request: Any = None
        self.bind(state)

    @reports_memory
    def bind(self, state: State) -> None:
        if self._request is None:
            self._request = self._program.compiled.model.create_infer_request()
        for name, layout in self._program.block_layouts.items():
            self._request.set_tensor(name, self._program.tensor(state[name], layout))
        self.state = state

    def unbind(self) -> bool:
        self._request = None  # a request keeps its KV tensors alive, and a new one is cheap
        return True

    @reports_memory
    def run(self, step: Step) -> Outputs:
        program = self._program
        inputs = program.host.inputs(step)
        if program.block_layouts:
            inputs |= sequence_inputs(step, program.block_size, windowed=bool(program.windowed))
        infer(self._request, inputs)
        return program.host.outputs(self._request, step)

    def close(self) -> None:
        self._request = None
