"""Fuses each `Linear` with the cheap nodes around it, so that a backend can run them in one kernel."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from runtime_core.graph import Graph, Node, ops


@dataclass(frozen=True, eq=False, kw_only=True)
class Product:
    """A `Linear` with at most one epilogue: RoPE, a gate or a residual."""

    linear: ops.Linear
    result: Node  # the last of the fused nodes, whose value the product computes
    rope: ops.RoPE | None = None
    gate: ops.Linear | None = None  # the result is `activation(gate) * linear`
    activation: ops.SiLU | ops.GELU | None = None
    residual: Node | None = None  # added to the product
    cache: ops.KVWrite | None = None  # if set, the result is written only there, as the keys or the values


@dataclass(frozen=True, eq=False, kw_only=True)
class Projection:
    """The products that read one `source`. If there is a `norm`, it first normalises the source's whole rows."""

    source: Node
    norm: ops.RMSNorm | None
    products: tuple[Product, ...]


def fuse(graph: Graph, *, pairs: Callable[[ops.Linear, ops.Linear], bool]) -> list[Node | Projection]:
    """Return the graph's nodes in running order, with every `Linear` and its fused nodes inside a `Projection`.

    `pairs(gate, up)` says whether the backend can compute those two as one gated `Product`.
    """
    return _Fusion(graph, pairs).steps()


def values_used(step: Node | Projection) -> list[Node]:
    """List the nodes whose values a step of `fuse` reads or writes, for `plan_scratch`.

    A `KVWrite` is left out, since its value lies in the KV cache.
    """
    if isinstance(step, Projection):
        used = [step.source, *(node for p in step.products for node in (p.residual, p.cache or p.result) if node)]
    else:
        used = [*step.inputs, step]
    return [node for node in used if not isinstance(node, ops.KVWrite)]


class _Fusion:
    """The state of one call of `fuse`. Nodes are fused only if nothing else reads the values between them."""

    def __init__(self, graph: Graph, pairs: Callable[[ops.Linear, ops.Linear], bool]) -> None:
        self._graph = graph
        self._can_pair = pairs
        self._readers: dict[Node, list[Node | None]] = defaultdict(list)
        for node in graph.nodes:
            for source in node.inputs:
                self._readers[source].append(node)
        for node in graph.outputs.values():
            self._readers[node].append(None)  # None stands for the graph's caller
        self._absorbed: set[Node | None] = set()

    def steps(self) -> list[Node | Projection]:
        by_source: dict[Node, list[ops.Linear]] = defaultdict(list)
        for linear in self._graph.find(ops.Linear):
            by_source[linear.x].append(linear)
        placed = dict(self._projection(source, linears) for source, linears in by_source.items())
        return [placed.get(node, node) for node in self._graph.nodes if node in placed or node not in self._absorbed]

    def _projection(self, source: Node, linears: list[ops.Linear]) -> tuple[Node, Projection]:
        """Fuse the `Linear` nodes that read `source`. Returns the node in whose place they run, and the projection."""
        gated = [product for linear in linears if (product := self._gated_product(linear))]
        plain = [linear for linear in linears if not any(linear in (p.linear, p.gate) for p in gated)]
        alone = len(linears) == 1
        products = self._with_kv_writes([*gated, *(self._ungated_product(linear, alone=alone) for linear in plain)])
        norm = None
        only_these_read_it = len(self._readers[source]) == len(linears)
        if only_these_read_it and isinstance(source, ops.RMSNorm) and source.gain.columns == source.width:
            norm = source
        self._absorbed.update([norm], *((p.linear, p.gate, p.activation, p.result, p.cache) for p in products))
        place = products[0].result if products[0].residual else linears[0]
        return place, Projection(source=norm.x if norm else source, norm=norm, products=tuple(products))

    def _gated_product(self, gate: ops.Linear) -> Product | None:
        """Match `activation(gate) * up`, where `up` is a `Linear` of the same source."""
        activation = self._sole_reader(gate)
        if not isinstance(activation, ops.SiLU | ops.GELU):
            return None
        result = self._sole_reader(activation)
        if not isinstance(result, ops.Multiply):
            return None
        up = result.right if result.left is activation else result.left
        if isinstance(up, ops.Linear) and up.x is gate.x and self._sole_reader(up) and self._can_pair(gate, up):
            return Product(linear=up, gate=gate, activation=activation, result=result)
        return None

    def _ungated_product(self, linear: ops.Linear, *, alone: bool) -> Product:
        """Fuse the RoPE or the residual that follows a `Linear`, if there is one.

        A residual is fused only if no other `Linear` reads the same source (`alone`). The projection has to wait for
        the residual, which could be too late for the readers of its other products.
        """
        reader = self._sole_reader(linear)
        if isinstance(reader, ops.RoPE):
            return Product(linear=linear, rope=reader, result=reader)
        if isinstance(reader, ops.Add) and alone and reader not in self._absorbed:
            residual = reader.right if reader.left is linear else reader.left
            return Product(linear=linear, residual=residual, result=reader)
        return Product(linear=linear, result=linear)

    def _with_kv_writes(self, products: list[Product]) -> list[Product]:
        """Send keys and values straight to the KV cache, if both are among these products."""
        readers = [self._sole_reader(product.result) for product in products]
        return [
            replace(product, cache=reader)
            if isinstance(reader, ops.KVWrite) and readers.count(reader) == 2
            else product
            for product, reader in zip(products, readers, strict=True)
        ]

    def _sole_reader(self, node: Node) -> Node | None:
        readers = self._readers[node]
        return readers[0] if len(readers) == 1 else None
