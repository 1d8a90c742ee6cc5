"""The default precision of embedders, whose float matrices are multiplied in BF16 where that is faster."""

from dataclasses import replace

from runtime_core.graph import WEIGHT_TYPES, Graph, Node, ops
from runtime_core.graph.rounded import RoundedToBF16
from runtime_core_cpu import structs


def is_faster_in_bf16(isa: structs.Isa, cpu_name: str) -> bool:
    """AMD's cores multiply twice as many BF16 values as float32 in a cycle. Intel's multiply fewer, and Arm's vary."""
    return bool(isa.extensions & structs.BF16_DOT) and "AMD" in cpu_name


def with_bf16_matrices(graph: Graph) -> Graph:
    """The graph with its products' F32 and F16 matrices rounded. Tables, biases and gains stay as they are stored."""
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copy = node.with_inputs(copies)
        if isinstance(copy, ops.Linear) and copy.weight.type.name in ("F32", "F16"):
            copy = replace(copy, weight=RoundedToBF16.of(copy.weight, WEIGHT_TYPES["BF16"]))
        copies[node] = copy
    return Graph({name: copies[node] for name, node in graph.outputs.items()})
