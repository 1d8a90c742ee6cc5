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
    return graph.rewritten(_in_bf16)


def _in_bf16(node: Node) -> Node:
    if isinstance(node, ops.Linear) and node.weight.type.name in ("F32", "F16"):
        return replace(node, weight=RoundedToBF16.of(node.weight, WEIGHT_TYPES["BF16"]))
    return node
