"""Tells from a graph which 16-bit types its activations can be computed in."""

from runtime_core.graph import Graph, ops
from runtime_core_openvino.exported.reader import ExportedModel


def overflows_float16(graph: Graph) -> bool:
    """An export's graph is one node, so its own files must tell."""
    if exported := graph.find(ExportedModel):
        return exported[0].overflows_float16
    return graph.overflows_float16


def tolerates_bfloat16(graph: Graph) -> bool:
    """Whether every product rounds its input to 8 bits anyway, and nothing else depends on the last bits of a value.

    A router's choice of experts does, and so does a recurrent state, in which errors add up.
    """
    products = graph.find(ops.Linear)
    is_sensitive = any(isinstance(node, ops.BaseExperts | ops.Recurrent) for node in graph.nodes)
    return bool(products) and all(node.weight.type.bits for node in products) and not is_sensitive
