"""The hooks that the core calls once the CPU device is open."""

from runtime_core.backend import (
    Buffer,
    DeviceOptions,
    GraphCache,
    KVLayout,
    Limits,
    MemoryPool,
    Reuse,
    State,
    available_memory,
    hookimpl,
    host_allocator,
    host_device,
    rebind_if_changed,
)
from runtime_core.errors import DeviceError
from runtime_core.graph import Graph, Node, ops
from runtime_core_cpu.library import instruction_sets, library
from runtime_core_cpu.lowering.attention import LARGEST_HEAD
from runtime_core_cpu.lowering.lora import adapts_a_product
from runtime_core_cpu.lowering.recurrent import LARGEST_KEY
from runtime_core_cpu.plan import OPERATIONS
from runtime_core_cpu.precision import is_faster_in_bf16, with_bf16_matrices
from runtime_core_cpu.program import CpuExecutable, CpuProgram
from runtime_core_cpu.scratch import SharedScratch
from runtime_core_cpu.settings import Settings
from runtime_core_cpu.structs import KV_TYPES
from runtime_core_cpu.threads import Threads

# Packed experts decode faster, but packing takes time and private memory. Those of a larger model stay in its file.
_LARGEST_PACKED_MODEL = 4 * 2**30


class CpuDevice:
    """The open CPU: its options, its memory pool and its threads. One executable serves steps of every shape."""

    def __init__(self, options: DeviceOptions) -> None:
        usable = instruction_sets()
        is_small = options.model_bytes <= min(_LARGEST_PACKED_MODEL, available_memory() // 2)
        self._settings = Settings(
            isa=usable[options.choose("instructions", list(usable))],
            float_activations=options.choose("activations", ["int8", "f32"]) == "f32",
            kv_type=options.choose("kv_type", KV_TYPES),
            packs_later=options.choose("packing", ["background", "at_load"]) == "background",
            map_experts=options.choose("experts", ["packed", "mapped"], "packed" if is_small else "mapped") == "mapped",
        )
        # A vector's direction hardly moves in BF16, but a reranker's close scores could change places.
        may_round = options.task == "embed" and not self._settings.float_activations
        self._rounds_matrices = may_round and is_faster_in_bf16(self._settings.isa, host_device(priority=0).name)
        if self._settings.isa.name == b"amx" and not library().ask_for_amx():
            raise DeviceError("the system does not let this process use AMX", remedy="choose other instructions")
        self._pool = MemoryPool(host_allocator())
        self._scratch = SharedScratch(self._pool)
        self._threads = Threads(options.threads)

    @hookimpl
    def supports(self, node: Node) -> bool:
        if type(node) not in OPERATIONS or not _has_sizes_that_fit(node, self._settings.isa.lanes):
            return False
        if isinstance(node, ops.LoRA):
            return adapts_a_product(node)
        one_of_each_type = {weight.type.name: weight for weight in node.weights}.values()
        return all(self._settings.describe(weight).type >= 0 for weight in one_of_each_type)

    @hookimpl
    def memory_needed(self, node: Node) -> int:
        # The system can drop the pages of a mapped file, and read them again.
        return 0 if self._settings.maps(node) else sum(weight.nbytes for weight in node.weights)

    @hookimpl
    def memory_pool(self) -> MemoryPool:
        return self._pool

    @hookimpl
    def graph_cache(self) -> GraphCache:
        return GraphCache(share=0)  # an executable holds only a few addresses, so it needs no memory budget

    @hookimpl
    def kv_layout(self) -> KVLayout:
        return self._settings.kv_layout

    @hookimpl
    def buffer_id(self, buffer: Buffer) -> int:
        return buffer.serial

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> CpuProgram:
        if self._rounds_matrices:
            graph = with_bf16_matrices(graph)
        return CpuProgram(graph, limits, self._settings, self._pool, self._threads, self._scratch)

    @hookimpl
    def graph_key(self) -> str:
        return "any step"

    @hookimpl
    def check_reuse(self, executable: CpuExecutable, state: State) -> Reuse:
        return rebind_if_changed(executable, state)

    @hookimpl
    def compile_graph(self, program: CpuProgram, state: State) -> CpuExecutable:
        return CpuExecutable(program, state)

    @hookimpl
    def close_device(self) -> None:
        self._threads.close()


def _has_sizes_that_fit(node: Node, lanes: int) -> bool:
    match node:
        case ops.KVWrite():
            return node.head_size <= LARGEST_HEAD
        case ops.LatentAttention():  # each head's rows of its two matrices must be whole panels
            whole = node.rank % lanes == 0 and node.width // node.heads % lanes == 0
            return whole and max(node.rank, node.rotated_key.width) <= LARGEST_HEAD
        case ops.GatedDelta(key_size=rows) | ops.Mamba2(state_size=rows):
            return rows <= LARGEST_KEY
    return True
