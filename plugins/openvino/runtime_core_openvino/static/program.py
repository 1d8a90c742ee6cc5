"""Runs one sequence at a time, padded to a fixed shape. Prefill and decode each have a compiled model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core import backend
from runtime_core.backend import Limits, State
from runtime_core.graph import Graph, Outputs, Step, ops
from runtime_core_openvino.compiler import CompiledModel, Compiler
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.host_share import HostShare
from runtime_core_openvino.lowering import Lowering
from runtime_core_openvino.static.attention import Mask, StaticAttention
from runtime_core_openvino.static.past import Past, cache_name
from runtime_core_openvino.vendor import infer, ov, reports_memory

_PREFILL_TOKENS = 128
_WEIGHT_COPIES = 4  # the most copies of the weights: ours and OpenVINO's, for prefill and for decode


class Shape(NamedTuple):
    """The padded numbers of tokens and of selected rows that a model is compiled for."""

    tokens: int
    rows: int  # 1, unless the logits of a whole prompt are wanted


class StaticProgram(backend.Program):
    """What a graph's static models share. Nothing is compiled until a step needs a `StaticModel`."""

    default_context = 2048

    def __init__(self, graph: Graph, limits: Limits, hardware: Hardware) -> None:
        self.graph = graph
        self.host = HostShare(graph)
        self.compiler = Compiler(graph, hardware)
        self.limits = Limits(tokens=min(limits.tokens, _PREFILL_TOKENS), sequences=1)
        self.block_size = hardware.block_size
        self.kv_type = {"f16": np.float16, "f32": np.float32}[hardware.kv_type]
        self.masks = {Mask.of(node) for node in graph.find(ops.BaseAttention)}
        self.selected_inputs = {node.name for node in graph.find(ops.Input) if node.selected}
        self._caches = list(dict.fromkeys(node.cache for node in graph.find(ops.BaseAttention)))
        token_bytes = [cache.width * np.dtype(self.kv_type).itemsize for cache in self._caches for _ in "kv"]
        self.block_bytes = {cache_name(index): self.block_size * nbytes for index, nbytes in enumerate(token_bytes)}
        self.nbytes = self.default_context * sum(token_bytes) + _WEIGHT_COPIES * self.compiler.weight_bytes
        self._past: Past | None = None

    def shape_for(self, step: Step) -> Shape:
        tokens = 1 if len(step.tokens) == 1 else self.limits.tokens
        return Shape(tokens, tokens if len(step.rows) > 1 else 1)

    def past(self, context: int) -> Past:
        """The contiguous KV copy for this context size, which the prefill and decode models share."""
        if self._past is None or self._past.context != context:
            self._past = Past(self._caches, context, self.kv_type)
        return self._past

    def close(self) -> None:
        self._past = None


class StaticModel(backend.Executable):
    """The graph compiled for one shape and one context size, with its infer request."""

    @reports_memory
    def __init__(self, program: StaticProgram, shape: Shape, state: State) -> None:
        self._program = program
        self._shape = shape

        def lower() -> Lowering:
            attention = StaticAttention(shape.tokens, state.context, program.kv_type)
            return Lowering(program.graph, program.compiler.hardware, attention, *shape)

        self._compiled = CompiledModel(program.compiler, (shape, state.context), lower)
        self._request = self._compiled.model.create_infer_request()
        self.bind(state)
        with self._compiled.warming_up():
            self._infer(Step.padding(program.graph, 1))

    def bind(self, state: State) -> None:
        self.state = state
        self._past = self._program.past(state.context)
        self._past.forget()
        for index, array in enumerate(self._past.arrays):
            self._request.set_tensor(cache_name(index), ov.Tensor(array, shared_memory=True))

    def unbind(self) -> bool:
        return True  # the request reads only the `Past`, and never the paged buffers

    @reports_memory
    def run(self, step: Step) -> Outputs:
        program = self._program
        past = int(step.past_lengths[0])
        slots = step.slots(0, program.block_size)
        self._past.load(self.state, slots[:past])
        self._infer(step)
        first = len(program.host.results)
        new = [self._request.get_output_tensor(first + index).data for index in range(len(self._past.arrays))]
        self._past.append(self.state, slots[past:], new)
        return program.host.outputs(self._request, step)

    def close(self) -> None:
        del self._request, self._past
        self._compiled.close()

    def _infer(self, step: Step) -> None:
        tokens, rows = self._shape
        selected = self._program.selected_inputs
        padded = replace(
            step,
            tokens=_pad(step.tokens, tokens),
            positions=_pad(step.positions, tokens),
            rows=_pad(step.rows, rows),
            inputs={name: _pad(values, rows if name in selected else tokens) for name, values in step.inputs.items()},
        )
        inputs = self._program.host.inputs(padded)
        for mask in self._program.masks:
            inputs[mask.name] = mask.values(int(step.past_lengths[0]), len(step.tokens), tokens, self.state.context)
        infer(self._request, inputs)


def _pad(values: NDArray[Any], rows: int) -> NDArray[Any]:
    """Pad to `rows` by repeating the last row, so that the padding is finite whenever the step is."""
    padding = [(0, rows - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, padding, "edge") if len(values) else np.pad(values, padding)
