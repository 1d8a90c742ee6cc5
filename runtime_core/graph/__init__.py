"""What a backend is asked to run: a graph of operations over weights, one step at a time."""

from runtime_core.graph import ops
from runtime_core.graph.converted import Converted
from runtime_core.graph.digest import graph_digest
from runtime_core.graph.graph import ARGMAX, CANDIDATES, LOGITS, ONWARD, Graph
from runtime_core.graph.ops import Node
from runtime_core.graph.quants import WEIGHT_TYPES, Groups, WeightType
from runtime_core.graph.step import Outputs, Recurrence, Step, kv_slots
from runtime_core.graph.weight import Weight

__all__ = [
    "ARGMAX",
    "CANDIDATES",
    "LOGITS",
    "ONWARD",
    "WEIGHT_TYPES",
    "Converted",
    "Graph",
    "Groups",
    "Node",
    "Outputs",
    "Recurrence",
    "Step",
    "Weight",
    "WeightType",
    "graph_digest",
    "kv_slots",
    "ops",
]
