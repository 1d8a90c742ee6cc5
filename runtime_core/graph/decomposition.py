"""Replaces the nodes that a device lacks by their decompositions, again and again until it has them all."""

from collections.abc import Callable

from runtime_core.graph.graph import Graph, in_order
from runtime_core.graph.ops import Input, Node

Supports = Callable[[Node], bool]


def decompose_node(node: Node, supports: Supports) -> tuple[Node, ...]:
    """The nodes that compute this node's value from its inputs. An unsupported node with no decomposition stays."""
    if supports(node):
        return (node,)
    return in_order([_simplest(node, supports, {})], given=node.inputs)


def decompose_graph(graph: Graph, supports: Supports) -> Graph:
    """The same graph with `decompose_node` applied throughout."""
    replacements: dict[Node, Node] = {}
    host_inputs: dict[str, Node] = {}
    for node in graph.nodes:
        replacements[node] = _simplest(node.with_inputs(replacements), supports, host_inputs)
    outputs = {name: replacements[node] for name, node in graph.outputs.items()}
    return Graph(outputs, cuts=[replacements[cut] for cut in graph.cuts])


def _simplest(node: Node, supports: Supports, host_inputs: dict[str, Node]) -> Node:
    if isinstance(node, Input) and (node.from_positions or node.from_tokens):
        return host_inputs.setdefault(node.name, node)  # every layer shares one, so it is computed and sent once
    decomposition = None if supports(node) else node.decompose()
    if decomposition is None:
        return node
    replacements: dict[Node, Node] = {}
    for simpler in in_order([decomposition], given=node.inputs):
        replacements[simpler] = _simplest(simpler.with_inputs(replacements), supports, host_inputs)
    return replacements.get(decomposition, decomposition)
