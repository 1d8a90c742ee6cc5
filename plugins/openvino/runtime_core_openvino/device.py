"""The hooks of an opened OpenVINO device."""

from runtime_core import backend
from runtime_core.backend import Buffer, DeviceOptions, GraphCache, HostPool, Limits, Reuse, State, hookimpl
from runtime_core.graph import Graph, Node
from runtime_core_openvino import lowering
from runtime_core_openvino.program import InferRequest, OpenVINOProgram


class OpenVINODevice:
    def __init__(self, options: DeviceOptions) -> None:
        self._threads = options.threads
        int8_activations = options.choose("activations", ["int8", "f32"]) == "int8"
        # Every precision is stated, since the defaults differ by CPU and round KV to 8 bits.
        self._config = {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": options.choose("kv_type", ["f16", "f32"]),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 if int8_activations else 0,
            "INFERENCE_NUM_THREADS": options.threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # two processes would pin themselves to the same cores
        }

    @hookimpl
    def supports(self, node: Node) -> bool:
        return lowering.supports(node)

    @hookimpl
    def memory_pool(self) -> HostPool:
        return HostPool()

    @hookimpl
    def buffer_id(self, buffer: Buffer) -> int:
        return buffer.serial

    @hookimpl
    def graph_cache(self) -> GraphCache:
        return GraphCache(max_entries=4)

    @hookimpl
    def load_graph(self, graph: Graph, limits: Limits) -> OpenVINOProgram:
        return OpenVINOProgram(graph, limits, threads=self._threads, config=self._config)

    @hookimpl
    def graph_key(self) -> str:
        return "dynamic"

    @hookimpl
    def check_reuse(self, executable: InferRequest, state: State) -> Reuse:
        return backend.rebind_if_changed(executable, state)

    @hookimpl
    def compile_graph(self, program: OpenVINOProgram, state: State) -> InferRequest:
        return InferRequest(program, state)
