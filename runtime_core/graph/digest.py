"""A hash of what a graph computes, under which a compiled form of it can be cached on disk."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import xxhash

from runtime_core.graph.graph import Graph
from runtime_core.graph.ops import Node
from runtime_core.graph.weight import Weight


def graph_digest(graph: Graph, threads: int = 1) -> str:
    """Hash the structure, every attribute and every byte of the weights. A file's path or time could mislead."""
    with ThreadPoolExecutor(threads) as workers:
        digests = dict(zip(graph.weights, workers.map(_weight_digest, graph.weights), strict=True))
    nodes = [(_describe_fields(node), [digests[weight] for weight in node.weights]) for node in graph.nodes]
    outputs = {name: node.name for name, node in graph.outputs.items()}
    return xxhash.xxh3_128_hexdigest(repr((nodes, outputs)).encode())


def _describe(value: object) -> object:
    """A stand-in for a field's value whose `repr` is complete, and the same in every process."""
    match value:
        case Node():
            return value.name
        case Weight():
            return Weight.__name__  # only its place: its bytes are hashed with the node's other weights
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case Mapping():
            return [(key, _describe(member)) for key, member in value.items()]
        case tuple() | list():
            return [_describe(member) for member in value]
    return _describe_fields(value) if is_dataclass(value) else value


def _describe_fields(record: Any) -> object:
    values = [_describe(getattr(record, each.name)) for each in fields(record) if each.metadata.get("digest", True)]
    return type(record).__name__, values


def _weight_digest(weight: Weight) -> str:
    digest = xxhash.xxh3_128(repr((weight.type.name, weight.origin.type.name, weight.shape)).encode())
    for rows in weight.chunks():
        digest.update(weight.origin.stored(rows).data)
    weight.release_pages()
    return digest.hexdigest()
