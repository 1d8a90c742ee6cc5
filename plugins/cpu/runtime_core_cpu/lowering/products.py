"""Matrix products, with the nodes that are fused into them."""

from collections import defaultdict

from runtime_core.backend import Product, Projection
from runtime_core.graph import Graph, Node, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering.attention import store_kv
from runtime_core_cpu.lowering.builder import Builder, Temporary
from runtime_core_cpu.lowering.lora import Adapters
from runtime_core_cpu.lowering.rows import FUNCTIONS, function_fields, norm_fields, rotate


class Projections:
    """Beyond what `fuse` finds, the kernels take a LayerNorm before products, and a function of one value after one.

    Those nodes are in `absorbed`, and need no operation of their own.
    """

    def __init__(self, graph: Graph, projections: list[Projection], adapters: Adapters) -> None:
        self._adapters = adapters
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for source in node.inputs:
                readers[source].append(node)
        for node in graph.outputs.values():
            readers[node] = []  # the caller reads it too, so its value must be kept
        self._functions: dict[Product, Node] = {}
        self.absorbed: set[Node] = set()
        for projection in projections:
            after = readers[projection.source]
            is_for_products = after and all(isinstance(reader, ops.Linear) for reader in after)
            if isinstance(projection.source, ops.LayerNorm) and is_for_products and not projection.norm:
                self.absorbed.add(projection.source)
            for product in projection.products:
                match readers[product.result]:
                    case [reader] if product.result is product.linear and _is_function_of_one(reader):
                        self._functions[product] = reader
                        self.absorbed.add(reader)

    def add(self, build: Builder, projection: Projection) -> None:
        """The input is prepared once for each weight type, and all the products run as one job."""
        source, products = projection.source, projection.products
        normed: ops.RMSNorm | ops.LayerNorm | None = projection.norm
        if isinstance(source, ops.LayerNorm) and source in self.absorbed:
            normed, source = source, source.x
        norm = norm_fields(build, normed) if normed else {}
        linears = [linear for product in products for linear in (product.linear, product.gate) if linear]
        shrinks = self._adapters.shrink(build, linears, source, normed)
        prepared = {}
        weight_of_each_type = {product.linear.weight.type: product.linear.weight for product in products}
        for kind, weight in weight_of_each_type.items():
            matrix = build.storage.matrix(weight)
            nbytes = build.settings.isa.prepared_bytes(matrix, build.limits.tokens)
            prepared[kind] = Temporary((projection, kind), nbytes)
            build.add(structs.PREPARE, source, x=source, out=prepared[kind], matrix=matrix, **norm)
        for product in products:
            fields = {"siblings": len(products) - 1 if product is products[0] else 0}
            for name, linear in (("lora", product.linear), ("gate_lora", product.gate)):
                if linear in shrinks:
                    fields[name] = len(build.stages[-1]) - shrinks[linear]
            self._multiply(build, product, prepared[product.linear.weight.type], **fields)
        for product in products:
            if product.rope:
                rotate(build, product.rope, product.result)
            if product.cache:
                store_kv(build, product.cache, product.result, is_values=product.result is product.cache.values)

    def _multiply(self, build: Builder, product: Product, prepared: Temporary, **fields: object) -> None:
        fields["matrix"] = build.storage.matrix(product.linear.weight, product.linear.bias)
        if product.gate:
            fields["gate"] = build.storage.matrix(product.gate.weight, product.gate.bias)
        if function := product.activation or self._functions.get(product):
            fields |= function_fields(function)
        out = self._functions.get(product, product.result)
        build.add(structs.PRODUCT, out, x=prepared, y=product.residual, out=out, **fields)


def _is_function_of_one(node: Node) -> bool:
    return type(node) in FUNCTIONS and len(node.inputs) == 1
