"""Tells from a graph whether its activations go beyond float16."""

from runtime_core.graph import Graph, ops
from runtime_core_openvino.exported.reader import ExportedModel


def overflows_float16(graph: Graph) -> bool:
    """Recognise Gemma 3 by its GELU and by the norms whose large gains feed the residual stream."""
    if exported := graph.find(ExportedModel):
        return exported[0].overflows_float16
    return bool(graph.find(ops.GELU)) and any(isinstance(node.right, ops.RMSNorm) for node in graph.find(ops.Add))
