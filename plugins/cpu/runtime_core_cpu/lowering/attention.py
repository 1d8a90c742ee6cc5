"""Attention and its caches."""

from collections.abc import Callable
from typing import Any

from runtime_core.graph import Node, Weight, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering.builder import Builder, Place, Temporary

LARGEST_HEAD = 512  # as in native/kernels/cache.h

_NO_WINDOW = 2**30
_PARTIAL_SUMS = 2**13  # that fit attention's scratch, if heads have 128 values or more


def store_kv(build: Builder, cache: ops.KVWrite | ops.LatentAttention, x: Node, *, is_values: bool) -> None:
    build.add(structs.STORE_KV, x, x=x, cache=_describe(build, cache), is_values=is_values)


def _write(build: Builder, node: ops.KVWrite) -> None:
    store_kv(build, node, node.keys, is_values=False)
    store_kv(build, node, node.values, is_values=True)


def _attend(build: Builder, node: ops.BaseAttention) -> None:
    build.add(
        structs.ATTEND,
        node,
        x=node.queries,
        y=node.two_way if isinstance(node, ops.SpanAttention) else None,
        weights=build.floats(node.sinks) if isinstance(node, ops.SinkAttention) else None,
        out=node,
        causal=node.causal if isinstance(node, ops.Attention) else True,
        window=min(node.window or _NO_WINDOW, _NO_WINDOW),
        **_shared_fields(build, node, node.cache),
    )


def _attend_to_latents(build: Builder, node: ops.LatentAttention) -> None:
    """The keys' matrix is folded into the queries, and the values' into the result, so nothing cached is expanded."""
    width = node.heads * node.rank

    def prepare(x: Place, weight: Weight) -> dict[str, object]:
        """Prepare each head's part of `x`, and return the fields of its product with that head's rows."""
        matrix = build.storage.matrix(weight)
        nbytes = build.settings.isa.prepared_bytes(matrix, node.heads * build.limits.tokens)
        fields = {"matrix": matrix, "heads": node.heads}
        prepared = build.add_stage(structs.PREPARE, node, nbytes, x=x, width=node.heads * weight.columns, **fields)
        return {"x": prepared, "width": weight.rows, **fields}

    store_kv(build, node, node.latent, is_values=False)
    store_kv(build, node, node.rotated_key, is_values=True)
    queries = build.add_stage(structs.PRODUCT, node, build.row_bytes(width), **prepare(node.queries, node.key_up))
    fields = {"x": queries, "z": node.rotated_queries, "width": width, "causal": True, "window": _NO_WINDOW}
    mixed = build.add_stage(structs.ATTEND, node, build.row_bytes(width), **fields, **_shared_fields(build, node, node))
    product = prepare(mixed, node.value_up)
    build.begin_stage()
    build.add(structs.PRODUCT, node, out=node, **product)


def _shared_fields(
    build: Builder, node: ops.BaseAttention | ops.LatentAttention, cache: ops.KVWrite | ops.LatentAttention
) -> dict[str, object]:
    described = _describe(build, cache)
    floats = _PARTIAL_SUMS * max(128, described.head_size)
    return {"cache": described, "constant": node.scale, "partials": Temporary(node, 4 * floats), "size": floats}


def _describe(build: Builder, node: ops.KVWrite | ops.LatentAttention) -> structs.Cache:
    shared = {"index": build.caches.index(node), "type": structs.KV_TYPES.index(build.settings.kv_type)}
    if isinstance(node, ops.LatentAttention):
        return structs.Cache(heads=1, head_size=node.rank, rotated=node.rotated_key.width, **shared)
    return structs.Cache(heads=node.heads, head_size=node.head_size, windowed=node in build.graph.windows, **shared)


LOWERINGS: dict[type[Node], Callable[[Builder, Any], None]] = {
    ops.KVWrite: _write,
    ops.Attention: _attend,
    ops.SinkAttention: _attend,
    ops.SpanAttention: _attend,
    ops.LatentAttention: _attend_to_latents,
}
