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
from runtime_core_openvino.dynamic.recurrent import PagedRecurrence
from runtime_core_openvino.dynamic.slots import SlotLayout, Slots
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
            name for cache, names in cache_names(graph).items() if cache in graph.windows for name in names
        ]
        self.slot_layout = SlotLayout(graph, limits.tentative)
        self.slot_bytes = self.slot_layout.slot_bytes

        def lower() -> Lowering | PagedExport:
            if exported := graph.find(ExportedModel):
                return PagedExport(exported[0], self.host.results, hardware)
            return Lowering(graph, hardware, PagedAttention(graph), recurrence=PagedRecurrence(self.slot_layout))

        self.compiled = CompiledModel(Compiler(graph, hardware), ("dynamic", self.slot_layout.tentative), lower)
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
            for name, nbytes in self.slot_bytes.items():
                buffers[name] = pool.allocate(nbytes)
            state = State(buffers=buffers, buffer_ids=(), blocks=1, slots=1, context=self.block_size)
            with self.compiled.warming_up():
                request = InferRequest(self, state)
                for count in (1, 8):  # OpenVINO repacks float weights again for a step of several tokens
                    request.run(Step.padding(graph, count))
                request.close()
        finally:
            for buffer in buffers.values():
                pool.free(buffer)


class InferRequest(backend.Executable):
    """An OpenVINO infer request of the program's compiled model, bound to the buffers of KV and recurrent state."""

    def __init__(self, program: DynamicProgram, state: State) -> None:
        self._program = program
        self._request: Any = None
        self._slots: Slots | None = None
        self.bind(state)

    @reports_memory
    def bind(self, state: State) -> None:
        if self._request is None:
            self._request = self._program.compiled.model.create_infer_request()
        for name, layout in self._program.block_layouts.items():
            self._request.set_tensor(name, self._program.tensor(state[name], layout))
        if self._program.slot_bytes:
            self._slots = Slots(self._program.slot_layout, state, self._request)
        self.state = state

    def unbind(self) -> bool:
        self._request = self._slots = None  # a request keeps its KV tensors alive, and a new one is cheap
        return True

    @reports_memory
    def run(self, step: Step) -> Outputs:
        program = self._program
        inputs = program.host.inputs(step)
        if program.block_layouts:
            inputs |= sequence_inputs(step, program.block_size, windowed=bool(program.windowed))
        if self._slots:
            inputs |= self._slots.prepare(step)
        infer(self._request, inputs)
        if self._slots:
            self._slots.finish(step, first_result=len(program.host.results))
        return program.host.outputs(self._request, step)

    def close(self) -> None:
        self._request = self._slots = None
