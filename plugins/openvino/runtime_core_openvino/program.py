"""One compiled model for every length of step, and the infer requests that run it."""

import math
from typing import Any

from runtime_core import backend
from runtime_core.backend import HostPool, Limits, State
from runtime_core.graph import Graph, Outputs, Step, ops
from runtime_core_openvino.lowering import Lowering
from runtime_core_openvino.vendor import ov


class OpenVINOProgram(backend.Program):
    block_size = 32  # the only size that the CPU's paged attention takes

    def __init__(self, graph: Graph, limits: Limits, *, threads: int, config: dict[str, Any]) -> None:
        self.graph, self.limits = graph, limits
        self.lowering = Lowering(graph, threads)
        self.compiled = ov.Core().compile_model(self.lowering.model, "CPU", config)
        self.nbytes = 2 * self.lowering.products.nbytes  # OpenVINO repacks the weights, and keeps ours too

        ports = {name: self.compiled.input(name) for name in self.lowering.cache_names}
        self.cache_types = {name: port.element_type for name, port in ports.items()}
        self.block_shapes = {name: [d.get_length() for d in list(p.partial_shape)[1:]] for name, p in ports.items()}
        self.block_bytes = {name: math.prod(self.block_shapes[name]) * self.cache_types[name].size for name in ports}
        self._warm_up()

    def close(self) -> None:
        del self.compiled, self.lowering  # in this order: the model reads the lowering's arrays

    def _warm_up(self) -> None:
        """OpenVINO repacks weights as it first runs, and floats again for 8 tokens. Then the file's pages can go."""
        pool = HostPool()
        buffers = {name: pool.allocate(nbytes) for name, nbytes in self.block_bytes.items()}
        request = InferRequest(self, State(buffers=buffers, buffer_ids=(), blocks=1, context=self.block_size))
        for count in (1, 8):
            request.run(Step.padding(count))
            for weight in self.graph.weights:
                weight.release_pages()
        request.close()
        pool.trim()


class InferRequest(backend.Executable):
    def __init__(self, program: OpenVINOProgram, state: State) -> None:
        self._program = program
        self._request = program.compiled.create_infer_request()
        self.bind(state)

    def bind(self, state: State) -> None:
        for name, block_shape in self._program.block_shapes.items():
            cache = ov.Tensor(HostPool.view(state[name]), [state.blocks, *block_shape], self._program.cache_types[name])
            self._request.set_tensor(name, cache)
        self.state = state

    def run(self, step: Step) -> Outputs:
        lowering = self._program.lowering
        inputs = lowering.inputs(step)  # alive until the run ends, since the tensors share their memory
        for name, array in inputs.items():
            self._request.set_tensor(name, ov.Tensor(array, shared_memory=True))
        self._request.infer(share_outputs=True)

        outputs: Outputs = {}
        for name in step.outputs:
            node = self._program.graph.outputs[name]
            values = self._request.get_output_tensor(lowering.result_index[name]).data[:, 0]
            values = values[: len(step.rows)] if node.selected else values
            outputs[name] = backend.argmax(values) if isinstance(node, ops.Argmax) else values
        return outputs

    def close(self) -> None:
        del self._request
