"""Divides a graph into stages, each of which one launcher runs: the core's projections, and two fusions of norms."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from runtime_core import backend
from runtime_core.backend import Projection
from runtime_core.graph import Graph, Node, Weight, ops
from runtime_core_cuda import packing, structs


@dataclass(frozen=True, kw_only=True)
class NormedHeads:
    """The norm and RoPE of each head of queries and keys, and the KV write, as Qwen3 and Gemma 3 have them."""

    query_norm: ops.RMSNorm
    key_norm: ops.RMSNorm
    queries: ops.RoPE
    cache: ops.KVWrite

    @property
    def values(self) -> list[Node]:
        return [self.query_norm.x, self.key_norm.x, self.cache.values, self.queries]

    @property
    def absorbed(self) -> list[Node]:
        return [self.query_norm, self.key_norm, self.queries, self.cache.keys, self.cache]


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


Stage = Node | Projection | NormedHeads | AddedNorm


def values_used(stage: Stage) -> list[Node]:
    return stage.values if isinstance(stage, NormedHeads | AddedNorm) else backend.values_used(stage)


def stages_of(graph: Graph, keeps_bfloat: Callable[[Weight], bool]) -> Iterator[Stage]:
    def arithmetic(linear: ops.Linear) -> tuple[int, bool]:
        return packing.bits_of(linear.weight), keeps_bfloat(linear.weight)

    stages = backend.fuse(graph, pairs=lambda gate, up: arithmetic(gate) == arithmetic(up))
    fused = _fused_norms(graph, {stage for stage in stages if isinstance(stage, Node)})
    absorbed = {node for each in fused.values() for node in each.absorbed}
    for stage in stages:
        if isinstance(stage, Projection):
            yield from _parts(stage, keeps_bfloat)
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


def _fused_norms(graph: Graph, unfused: set[Node]) -> dict[Node, NormedHeads | AddedNorm]:
    """The fusions, each by the node before which it runs."""
    readers = Counter([*(source for node in graph.nodes for source in node.inputs), *graph.outputs.values()])
    private = {node for node in unfused if readers[node] == 1}  # these can vanish into their only reader
    fused: dict[Node, NormedHeads | AddedNorm] = {}
    for node in graph.nodes:
        if isinstance(node, ops.Attention) and (heads := _normed_heads(node)) and private.issuperset(heads.absorbed):
            fused[node] = heads
        if isinstance(node, ops.Add) and node in unfused:
            for norm in node.inputs:
                if isinstance(norm, ops.RMSNorm) and norm in private and norm.gain.columns == norm.width:
                    fused[node] = AddedNorm(norm=norm, result=node)
    return fused


def _normed_heads(attention: ops.Attention) -> NormedHeads | None:
    match attention.queries, attention.cache.keys:
        case ops.RoPE(x=ops.RMSNorm() as query_norm) as queries, ops.RoPE(x=ops.RMSNorm() as key_norm) as keys:
            sizes = {query_norm.gain.columns, key_norm.gain.columns, queries.head_size, attention.cache.head_size}
            same_rope = np.array_equal(queries.frequencies, keys.frequencies)
            if len(sizes) == 1 and same_rope and query_norm.epsilon == key_norm.epsilon:
                return NormedHeads(query_norm=query_norm, key_norm=key_norm, queries=queries, cache=attention.cache)
    return None
