"""A graph loaded on the CPU, and the executable that runs a whole step in one native call."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core import backend
from runtime_core.backend import Buffer, Limits, MemoryPool, State, host_view
from runtime_core.graph import ONWARD, Graph, Node, Outputs, Step, ops
from runtime_core_cpu import structs
from runtime_core_cpu.packing import BackgroundPacker
from runtime_core_cpu.plan import Plan
from runtime_core_cpu.scratch import SharedScratch
from runtime_core_cpu.settings import Settings
from runtime_core_cpu.storage import Storage, address_of
from runtime_core_cpu.tail import of_selected_rows, with_selected_tail
from runtime_core_cpu.threads import Threads

# A step interleaves a mapped weight again for every 32 tokens, so one as long as an image's does better to wait.
_TOKENS_THAT_REPAY_PACKING = 1024


class CpuProgram(backend.Program):
    """A graph's packed weights, its scratch buffer and the native operations that run it."""

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        settings: Settings,
        pool: MemoryPool,
        threads: Threads,
        shared: SharedScratch,
    ) -> None:
        self.limits = limits
        self.block_size = settings.kv_layout.block_size
        self._run_native = settings.isa.run
        self._threads = threads
        given, graph = graph, with_selected_tail(graph)
        self._has_tail = graph is not given
        self._graph = graph  # which keeps the files of mapped experts open
        self._storage = Storage(settings, pool, threads)
        self._shared = shared
        self._borrowed: Buffer | None = None
        self._packer: BackgroundPacker | None = None
        borrowed_bytes = 0
        try:
            plan = Plan(graph, limits, settings, self._storage)
            if ONWARD in graph.outputs:
                self._borrowed, borrowed_bytes = shared.borrow(plan.nbytes)
            scratch = self._borrowed or self._storage.allocate(plan.nbytes)
        except BaseException:
            self.close()
            raise
        # Packing released each weight's pages, but reading a later weight maps its neighbours' pages again.
        for weight in (weight for node in graph.nodes if not settings.maps(node) for weight in node.weights):
            if weight not in self._storage.unpacked:
                weight.release_pages()
        self.nbytes = self._storage.nbytes + borrowed_bytes
        self._operations = plan.operations(address_of(scratch))
        self.windowed = [cache.name for cache in graph.windows]
        self.block_bytes = {cache.name: settings.block_bytes(cache) for cache in plan.caches}
        self.slot_bytes = plan.slot_bytes

        def view(node: Node) -> NDArray[Any]:
            if isinstance(node, ops.Argmax):
                return np.ndarray(limits.tokens, np.int32, host_view(scratch), plan.offsets[node])
            return np.ndarray((limits.tokens, node.width), np.float32, host_view(scratch), plan.offsets[node])

        self._inputs = {node.name: view(node) for node in graph.find(ops.Input)}
        self._outputs = {name: (view(node), node.selected) for name, node in plan.graph.outputs.items()}
        self._scales = {node.scales.name for node in given.find(ops.LoRA)}
        if self._storage.unpacked:
            self._packer = BackgroundPacker(self._storage.unpacked, self._operations, settings, threads)

    def warm_up(self) -> None:
        if self._packer:
            self._threads.is_started_up = True
            self._packer.finish()

    def run(self, step: Step, caches: int) -> Outputs:
        """Run a step. `caches` is the address of an array of the KV buffers' addresses.

        The outputs are views of scratch, which the next step overwrites, or copies if the scratch is shared.
        """
        if self._packer and len(step.tokens) >= _TOKENS_THAT_REPAY_PACKING:
            self._threads.is_started_up = True
            self._packer.wait()
        for name, rows in self._inputs.items():
            rows[: len(step.inputs[name])] = step.inputs[name]
        native = _describe(step, caches)
        if self._scales:
            native.uses_adapters = any(step.inputs[name].any() for name in self._scales)
        if self._has_tail:
            tail = of_selected_rows(step)  # named, so that its arrays outlive the call
            native.selected = ctypes.pointer(_describe(tail, caches))
            native.selected.contents.uses_adapters = native.uses_adapters
        with self._threads.turn():
            self._run_native(self._threads.handle, self._operations, len(self._operations), native)
        self._threads.is_started_up = True
        outputs = {}
        for name in step.outputs:
            rows, selected = self._outputs[name]
            outputs[name] = rows[: len(step.rows if selected else step.tokens)]
        return {name: rows.copy() for name, rows in outputs.items()} if self._borrowed else outputs

    def close(self) -> None:
        if self._packer:
            self._packer.stop()
        self._inputs = {}
        self._outputs = {}
        self._storage.close()
        if self._borrowed:
            self._shared.give_back(self._borrowed)
            self._borrowed = None


class CpuExecutable(backend.Executable):
    """A program with the addresses of its KV buffers. It runs steps of any shape."""

    def __init__(self, program: CpuProgram, state: State) -> None:
        self._program = program
        self.bind(state)

    def bind(self, state: State) -> None:
        addresses = [address_of(state[name]) for name in (*self._program.block_bytes, *self._program.slot_bytes)]
        self.state = state
        self._caches = (ctypes.c_void_p * len(addresses))(*addresses)

    def unbind(self) -> bool:
        return True  # it holds only addresses, which the next `bind` replaces

    def run(self, step: Step) -> Outputs:
        return self._program.run(step, ctypes.addressof(self._caches))


def _describe(step: Step, caches: int) -> structs.Step:
    """The native struct, which points into the step's arrays."""
    tables = step.block_tables, step.tables(windowed=True)
    arrays = (step.tokens, step.positions, step.starts, step.past_lengths, *tables, step.rows)
    sizes = (len(step.tokens), len(step.past_lengths), len(step.rows), step.block_tables.shape[1])
    slots = [array.ctypes.data for array in step.recurrence] if step.recurrence else [None] * 4
    return structs.Step(*(array.ctypes.data for array in arrays), *slots, caches, *sizes)
