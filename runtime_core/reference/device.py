"""The NumPy backend's hooks, program and executable."""

import logging
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from runtime_core import backend
from runtime_core.backend import Buffer, GraphCache, Limits, MemoryPool, Reuse, State, hookimpl, host_allocator
from runtime_core.graph import WEIGHT_TYPES, Graph, Node, Outputs, Step, Weight, ops
from runtime_core.graph.quants import Floats
from runtime_core.reference.current import Array, Pass
from runtime_core.reference.operations import OPERATIONS

log = logging.getLogger(__name__)

KV_LAYOUT = backend.KVLayout(block_size=16, value_bytes=4, frees_old_blocks=True)


@cache
def _blas() -> ThreadpoolController:
    """Find NumPy's BLAS, once, since that reads the list of every loaded library."""
    return ThreadpoolController().select(user_api="blas")


class NumpyProgram(backend.Program):
    block_size = KV_LAYOUT.block_size

    def __init__(self, graph: Graph, limits: Limits, threads: int) -> None:
        self.graph = graph
        self.limits = limits
        self.threads = threads
        self.block_bytes = {node.name: size for node in graph.nodes if (size := KV_LAYOUT.block_bytes(node))}
        self.windowed = [cache.name for cache in graph.windows]
        self.slot_bytes = {node.name: 4 * node.state_floats(limits.tentative) for node in graph.find(ops.Recurrent)}
        self._expanded: dict[Weight, Floats] = {}
        # Experts stay in the file, and a step converts only those that it chooses.
        experts = {weight for node in graph.find(ops.BaseExperts) for weight in node.weights}
        others = [weight for weight in graph.weights if weight not in experts]
        if sum(4 * weight.rows * weight.columns for weight in others) < backend.available_memory() / 2:
            for weight in others:
                self._expanded[weight] = weight.to_float()
                backend.note_loaded(weight)
            for weight in others:
                weight.release_pages()
        else:
            log.warning("the weights do not fit in memory as float32, so NumPy converts them on every step")
        self.nbytes = sum(values.nbytes for values in self._expanded.values())

    def values(self, weight: Weight) -> Floats:
        return self._expanded[weight] if weight in self._expanded else weight.to_float()

    def close(self) -> None:
        self._expanded.clear()


class NumpyExecutable(backend.Executable):
    def __init__(self, program: NumpyProgram, state: State) -> None:
        self._program = program
        self.state = state
        graph = program.graph
        self._inputs = {node: node.inputs for node in graph.nodes}
        self._dropped_after: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        last_reader = {source: node for node, sources in self._inputs.items() for source in sources}
        for source in last_reader.keys() - graph.outputs.values():
            self._dropped_after[last_reader[source]].append(source)

    def bind(self, state: State) -> None:
        self.state = state

    def unbind(self) -> bool:
        return True  # it takes views only while it runs

    def run(self, step: Step) -> Outputs:
        program = self._program
        current = Pass(step=step, state=self.state, program=program, values=program.values)
        results: dict[Node, Array] = {}
        # Overflow is not hidden: the engine refuses non-finite logits.
        with _blas().limit(limits=program.threads), np.errstate(all="ignore"):
            for node, sources in self._inputs.items():
                results[node] = OPERATIONS[type(node)](node, current, *[results[source] for source in sources])
                for source in self._dropped_after[node]:
                    del results[source]
        return {name: results[program.graph.outputs[name]] for name in step.outputs}


class NumpyDevice:
    def __init__(self, threads: int) -> None:
        self._threads = threads

    @hookimpl
    def supports(self, node: Node) -> bool:
        return type(node) in OPERATIONS and all(weight.type.name in WEIGHT_TYPES for weight in node.weights)

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        return 0 if isinstance(node, ops.BaseExperts) else sum(weight.nbytes for weight in node.weights)

    @hookimpl
    def kv_layout(self) -> backend.KVLayout:
        return KV_LAYOUT

    @hookimpl
    def memory_pool(self) -> MemoryPool:
        return MemoryPool(host_allocator())

    @hookimpl
    def buffer_id(self, buffer: Buffer) -> int:
        return buffer.serial

    @hookimpl
    def graph_cache(self) -> GraphCache:
        return GraphCache()

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> NumpyProgram:
        return NumpyProgram(graph, limits, self._threads)

    @hookimpl
    def graph_key(self) -> str:
        return "any step"

    @hookimpl
    def check_reuse(self, executable: NumpyExecutable, state: State) -> Reuse:
        return backend.rebind_if_changed(executable, state)

    @hookimpl
    def compile_graph(self, program: NumpyProgram, state: State) -> NumpyExecutable:
        return NumpyExecutable(program, state)
