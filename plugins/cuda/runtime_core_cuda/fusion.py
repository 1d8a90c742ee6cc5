"""Divides a graph into stages, each of which one launcher runs: the core's projections, and a few more fusions."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from runtime_core import backend
from runtime_core.backend import Projection
from runtime_core.graph import Graph, Node, Weight, ops
from runtime_core_cuda import structs
from runtime_core_cuda.storage import Storage


@dataclass(frozen=True, kw_only=True)
class NormedRotation:
    """A norm on each head, and the rotation that follows it."""

    norm: ops.RMSNorm
    result: ops.RoPE | ops.Rotary

    def is_like(self, other: "NormedRotation") -> bool:
        """Whether the two differ only in their inputs and their gains."""
        match self.result, other.result:
            case ops.RoPE(frequencies=ours), ops.RoPE(frequencies=theirs):
                same_angles = np.array_equal(ours, theirs)
            case ops.Rotary(turns=our_turns), ops.Rotary(turns=their_turns):
                same_angles = our_turns is their_turns
            case _:
                same_angles = False
        return same_angles and self.norm.epsilon == other.norm.epsilon


@dataclass(frozen=True, kw_only=True)
class NormedHeads:
    """The norm and rotation of each head of queries, as Qwen3 and Gemma have them.

    With `keys` it also writes the `cache`, and with a `value_norm` it first normalises each head of the values.
    """

    queries: NormedRotation
    keys: NormedRotation | None = None
    value_norm: ops.RMSNorm | None = None
    cache: ops.KVWrite | None = None

    @property
    def operands(self) -> dict[str, Node]:
        """The values that the kernel reads and writes, by their names in `structs.Heads`."""
        rotation = self.queries.result
        operands = {"queries": self.queries.norm.x, "out": rotation}
        if isinstance(rotation, ops.Rotary):
            operands["turns"] = rotation.turns
        if self.keys and self.cache:
            operands["keys"] = self.keys.norm.x
            operands["values"] = self.value_norm.x if self.value_norm else self.cache.values
        return operands

    @property
    def values(self) -> list[Node]:
        return list(self.operands.values())

    @property
    def absorbed(self) -> list[Node]:
        nodes = [node for each in (self.queries, self.keys) if each for node in (each.norm, each.result)]
        return [*nodes, *filter(None, (self.value_norm, self.cache))]


@dataclass(frozen=True, kw_only=True)
class AddedNorm:
    """A norm whose result is added to the residual stream, as in Gemma 3."""

    norm: ops.RMSNorm
    result: ops.Add

    @property
    def values(self) -> list[Node]:
        return [self.norm.x, self.result.right if self.result.left is self.norm else self.result.left, self.result]

    @property
    def absorbed(self) -> list[Node]:
        return [self.norm, self.result]


@dataclass(frozen=True, kw_only=True)
class AddedEmbedding:
    """The tokens' embeddings plus given rows, as in a model that sees images."""

    embedding: ops.Embed
    rows: ops.Input
    result: ops.Add

    @property
    def values(self) -> list[Node]:
        return [self.rows, self.result]

    @property
    def absorbed(self) -> list[Node]:
        return [self.embedding, self.result]


Fused = NormedHeads | AddedNorm | AddedEmbedding
Stage = Node | Projection | Fused


def values_used(stage: Stage) -> list[Node]:
    return stage.values if isinstance(stage, Fused) else backend.values_used(stage)


def stages_of(graph: Graph, storage: Storage) -> Iterator[Stage]:
    stages = backend.fuse(graph, pairs=lambda gate, up: storage.can_pair(gate.weight, up.weight))
    fused = _fusions(graph, {stage for stage in stages if isinstance(stage, Node)})
    absorbed = {node for each in fused.values() for node in each.absorbed}
    for stage in stages:
        if isinstance(stage, Projection):
            yield from _parts(stage, storage.keeps_bfloat)
            continue
        if stage in fused:
            yield fused[stage]
        if stage not in absorbed and not isinstance(stage, ops.Input):  # an input is uploaded with the step's arrays
            yield stage


def _parts(projection: Projection, keeps_bfloat: Callable[[Weight], bool]) -> Iterator[Projection]:
    """Split a projection that has more products than one kernel takes, or that needs its source in two types."""
    for is_bfloat in (False, True):
        alike = [product for product in projection.products if keeps_bfloat(product.linear.weight) == is_bfloat]
        for first in range(0, len(alike), structs.MOST_PRODUCTS):
            yield replace(projection, products=tuple(alike[first : first + structs.MOST_PRODUCTS]))


def _fusions(graph: Graph, unfused: set[Node]) -> dict[Node, Fused]:
    """The fusions, each by the node before which it runs."""
    readers = Counter([*(source for node in graph.nodes for source in node.inputs), *graph.outputs.values()])
    private = {node for node in unfused if readers[node] == 1}  # these can vanish into their only reader
    unwritten = unfused.intersection(graph.find(ops.KVWrite))  # only a cache's first reader may take over its writing
    fused: dict[Node, Fused] = {}
    for node in graph.nodes:
        if isinstance(node, ops.BaseAttention):
            if queries := _normed_rotation(node.queries, node.cache.head_size, private):
                is_first = node.cache in unwritten
                fused[node] = _with_cache(queries, node.cache, private) if is_first else NormedHeads(queries=queries)
            unwritten.discard(node.cache)
        if isinstance(node, ops.Add) and node in unfused:
            for own, other in (node.inputs, node.inputs[::-1]):
                if isinstance(own, ops.RMSNorm) and own in private and own.gain.columns == own.width:
                    fused[node] = AddedNorm(norm=own, result=node)
                if isinstance(own, ops.Embed) and own in private and isinstance(other, ops.Input):
                    fused[node] = AddedEmbedding(embedding=own, rows=other, result=node)
    return fused


def _normed_rotation(node: Node, head_size: int, private: set[Node]) -> NormedRotation | None:
    if isinstance(node, ops.RoPE | ops.Rotary) and node in private and node.head_size == head_size:
        norm = _head_norm(node.x, head_size, private)
        return NormedRotation(norm=norm, result=node) if norm else None
    return None


def _head_norm(node: Node, head_size: int, private: set[Node]) -> ops.RMSNorm | None:
    return node if isinstance(node, ops.RMSNorm) and node in private and node.gain.columns == head_size else None


def _with_cache(queries: NormedRotation, cache: ops.KVWrite, private: set[Node]) -> NormedHeads:
    """Fuse the keys and the KV write too, if the keys are treated as the queries are."""
    keys = _normed_rotation(cache.keys, cache.head_size, private)
    if not (keys and keys.is_like(queries)):
        return NormedHeads(queries=queries)
    value_norm = _head_norm(cache.values, cache.head_size, private)
    if value_norm and value_norm.epsilon != queries.norm.epsilon:
        value_norm = None
    return NormedHeads(queries=queries, keys=keys, value_norm=value_norm, cache=cache)
