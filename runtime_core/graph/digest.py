"""A hash of what a graph computes, under which a compiled form of it can be cached on disk."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import xxhash

from runtime_core.graph.graph import Graph
from runtime_core.graph.nesting import walk
from runtime_core.graph.ops import Node
from runtime_core.graph.weight import Weight


def graph_digest(graph: Graph, threads: int = 1) -> str:
    """Hash the structure, every attribute and every byte of the weights. A file's path or time could mislead."""
    with ThreadPoolExecutor(threads) as workers:
        digests = dict(zip(graph.weights, workers.map(_weight_digest, graph.weights), strict=True))
    nodes = [(type(node).__name__, _describe_fields(node, digests)) for node in graph.nodes]
    outputs = {name: node.name for name, node in graph.outputs.items()}
    return xxhash.xxh3_128_hexdigest(repr((nodes, outputs)).encode())


def _describe_fields(node: Node, digests: Mapping[Weight, str]) -> list[object]:
    """Stand-ins for all that the node's fields hold, whose `repr` is complete and the same in every process."""
    values = [getattr(node, each.name) for each in fields(node) if each.metadata.get("digest", True)]
    order: dict[int, int] = {}  # of the containers, by id
    described: list[object] = []
    for value, members in walk(values, stop_at=Node):
        if isinstance(value, Node):
            described.append(value.name)
        elif isinstance(value, Weight):
            described.append(digests[value])
        elif isinstance(value, np.ndarray):
            described.append((value.dtype.str, value.shape, value.tobytes()))
        elif members:
            order[id(value)] = len(order)
            described.append((type(value).__name__, members))
        else:
            described.append(("again", order[id(value)]) if id(value) in order else value)
    return described


def _weight_digest(weight: Weight) -> str:
    digest = xxhash.xxh3_128(repr((weight.type.name, weight.origin.type.name, weight.shape)).encode())
    for rows in weight.chunks():
        digest.update(weight.origin.stored(rows).data)
    weight.release_pages()
    return digest.hexdigest()
