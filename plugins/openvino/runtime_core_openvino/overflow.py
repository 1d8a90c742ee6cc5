"""Tells from a graph whether its activations go beyond float16."""

from runtime_core.graph import Graph
from runtime_core_openvino.exported.reader import ExportedModel


def overflows_float16(graph: Graph) -> bool:
    """An export's graph is one node, so its own files must tell."""
    if exported := graph.find(ExportedModel):
        return exported[0].overflows_float16
    return graph.overflows_float16
