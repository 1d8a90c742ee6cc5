"""Checks of each operation and each weight type.

Beside the operation under test, a check uses only operations that a plain Llama model needs. So whatever else a
device lacks, every operation that it claims is checked.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import WEIGHT_TYPES, Graph, Node, Weight, ops
from runtime_core.testing.experts import EXPERT_OPERATIONS, experts
from runtime_core.testing.pair import paired
from runtime_core.testing.recurrent import RECURRENT_OPERATIONS, rolls_back, starts_afresh
from runtime_core.testing.subject import Subject
from runtime_core.testing.support import Support, require_support
from runtime_core.testing.tiny import VOCAB_SIZE, random_weight

_WIDTH, _HEAD = 256, 64
# Prefill, decode, a mixed batch, a batch of decodes, and a chunk that follows earlier tokens across a block's edge.
_STEPS = ([19], [1], [1, 7, 3], [1, 1, 1], [45])


def _embed(name: str = "x", type_name: str = "F16", width: int = _WIDTH) -> Node:
    return ops.Embed(name=name, table=random_weight(name, VOCAB_SIZE, width, type_name=type_name))


def _ramp(first: float, last: float, count: int) -> NDArray[np.float32]:
    return np.linspace(first, last, count, dtype=np.float32)


def _linear(type_name: str = "F16", *, columns: int = _WIDTH, bias: Weight | None = None) -> Node:
    weight = random_weight("weight", 96, columns, type_name=type_name, spread=columns**-0.5)
    return ops.Linear(name="y", x=_embed(width=columns), weight=weight, bias=bias)


def _adapted(x: Node, name: str, type_name: str = "F16", width: int = 96) -> Node:
    """A product with adapters of ranks 3, 16 and 8. Rows use none, one, or the first and the last together."""

    def scales(positions: NDArray[np.int32]) -> NDArray[np.float32]:
        choices = np.array([[1, 0, 0], [0, 0, 0], [0, -0.5, 0], [0, 0, 2], [0.5, 0, 1]], np.float32)
        return choices[positions // 3 % 5].repeat([3, 16, 8], axis=1)

    weight = random_weight(name, width, x.width, type_name=type_name, spread=x.width**-0.5)
    return ops.LoRA(
        name=name,
        base=ops.Linear(name=f"{name} base", x=x, weight=weight),
        x=x,
        scales=ops.Input(name=f"{name} scales", columns=27, only_selected_rows=x.selected, from_positions=scales),
        down=random_weight(f"{name} down", 27, x.width, type_name="F32", spread=x.width**-0.5),
        up=random_weight(f"{name} up", width, 27, type_name="F32", spread=0.2),
    )


def _adapted_mlp() -> Node:
    """A device that fuses the norm, the gate or the residual must add each adapter's share in the right place."""
    x = replace(_norm(_WIDTH), name="normed")
    active = ops.SiLU(name="active", x=_adapted(x, "gate", "Q8_0"))
    gated = ops.Multiply(name="gated", left=active, right=_adapted(x, "up", "Q8_0"))
    return ops.Add(name="y", left=_embed("z"), right=_adapted(gated, "down", "Q4_0", _WIDTH))


def _norm(size: int) -> Node:
    return ops.RMSNorm(name="y", x=_embed(), gain=random_weight("gain", size, type_name="F32", mean=1), epsilon=0.3)


def _attention(kv_heads: int = 2, *, causal: bool = True, window: int | None = None) -> ops.Attention:
    keys, values = (_embed(name, width=kv_heads * _HEAD) for name in "kv")
    cache = ops.KVWrite(name="kv", keys=keys, values=values, head_size=_HEAD)
    return ops.Attention(name="y", queries=_embed(), cache=cache, scale=0.2, causal=causal, window=window)


def _between_norms() -> Node:
    """Attention as Gemma 3 has it, with a norm on each head and one on the result. A device may fuse those."""

    def normed(x: Node, size: int) -> Node:
        gain = random_weight(f"{x.name} gain", size, type_name="F32", mean=1, spread=0.3)
        return ops.RMSNorm(name=f"{x.name} norm", x=x, gain=gain, epsilon=0.3)

    queries, keys = (
        ops.RoPE(name=f"{x.name} rope", x=normed(x, _HEAD), frequencies=_ramp(1, 0.01, _HEAD // 2))
        for x in (_embed("q"), _embed("k", width=2 * _HEAD))
    )
    cache = ops.KVWrite(name="kv", keys=keys, values=_embed("v", width=2 * _HEAD), head_size=_HEAD)
    attention = ops.Attention(name="attention", queries=queries, cache=cache, scale=0.1)
    return ops.Add(name="y", left=_embed(), right=normed(attention, _WIDTH))


def _with_sinks(window: int | None = None) -> Node:
    """The sinks are about as large as the largest scores, so that they take a good share of the softmax."""
    plain = _attention()
    sinks = random_weight("sinks", plain.heads, type_name="F32", mean=3, spread=1.5)
    return ops.SinkAttention(name="y", queries=plain.queries, cache=plain.cache, scale=0.2, window=window, sinks=sinks)


def _with_spans(window: int | None = None) -> Node:
    plain = _attention()
    two_way = ops.Input(name="two_way", columns=1, from_positions=_in_every_other_run)
    return ops.SpanAttention(
        name="y", queries=plain.queries, cache=plain.cache, scale=0.2, window=window, two_way=two_way
    )


def _in_every_other_run(positions: NDArray[np.int32]) -> NDArray[np.float32]:
    """Mark every other run of consecutive positions. A sequence's tokens in a step are in one run."""
    runs = np.cumsum(np.diff(positions, prepend=positions[0] - 1) != 1)
    return np.asarray((runs + len(positions)) % 2, np.float32)[:, None]


def _sharing_a_cache() -> Node:
    """As in Gemma 4, whose later layers have no keys and values of their own."""
    first = replace(_attention(), name="first")
    return replace(first, name="y", queries=ops.Add(name="later", left=_embed("q"), right=first))


def _latent(heads: int, rank: int, plain: int, rotated: int, value_size: int, type_name: str = "F16") -> Node:
    return ops.LatentAttention(
        name="y",
        queries=_embed("q", width=heads * plain),
        rotated_queries=_embed("rotated q", width=heads * rotated),
        latent=_embed("latent", width=rank),
        rotated_key=_embed("rotated k", width=rotated),
        key_up=random_weight("key_up", heads * rank, plain, type_name=type_name, spread=rank**-0.5),
        value_up=random_weight("value_up", heads * value_size, rank, type_name=type_name, spread=rank**-0.5),
        scale=(plain + rotated) ** -0.5,
    )


def _layer_norm() -> Node:
    x = ops.Embed(name="x", table=random_weight("x", VOCAB_SIZE, _WIDTH, mean=2))
    gain, bias = (random_weight(name, _WIDTH, type_name="F32", mean=1) for name in ("gain", "bias"))
    return ops.LayerNorm(name="y", x=x, gain=gain, bias=bias, epsilon=0.3)


def _argmax() -> Node:
    """The rows hold whole numbers, so that ties are exact and common. Some hold a NaN or an infinity."""
    table = np.random.default_rng(0).integers(-9, 9, (VOCAB_SIZE, _WIDTH)).astype(np.float16)
    table[::7, 5], table[::11, 200], table[::13, 77] = np.nan, np.inf, -np.inf
    weight = Weight(name="x", type=WEIGHT_TYPES["F16"], shape=table.shape, storage=table.tobytes())
    x = ops.Embed(name="x", table=weight)
    return ops.Argmax(name="y", x=ops.Add(name="logits", left=x, right=x))


def _reordered(kept: int = 96) -> Node:
    weight = random_weight("weight", 96, _WIDTH, type_name="Q8_0", spread=0.1)
    order = np.random.default_rng(0).permutation(96)[:kept]
    return ops.Linear(name="y", x=_embed(), weight=replace(weight, shape=(kept, _WIDTH), row_order=order))


_OPERATIONS: dict[str, Callable[[], Node]] = {
    "Input": lambda: ops.Add(name="y", left=_embed(), right=ops.Input(name="given", columns=_WIDTH)),
    "Linear with a bias": lambda: _linear(bias=random_weight("bias", 96, type_name="F32")),
    "Linear with reordered rows": _reordered,
    "Linear with a few of its stored rows": partial(_reordered, 6),
    "LoRA": lambda: _adapted(_embed(), "y"),
    "LoRA on selected rows": lambda: _adapted(ops.SelectRows(name="rows", x=_embed()), "y"),
    "LoRA in a gated MLP": _adapted_mlp,
    "RMSNorm": partial(_norm, _WIDTH),
    "RMSNorm per head": partial(_norm, _HEAD),
    "LayerNorm": _layer_norm,
    "Rotary": lambda: ops.Rotary(name="y", x=_embed(), turns=_embed("turns", width=_HEAD)),
    "RoPE": lambda: ops.RoPE(name="y", x=_embed(), frequencies=_ramp(1, 0.01, _HEAD // 2)),
    "Attention": partial(_attention, 4),
    "Attention with grouped heads": _attention,
    "Attention with a window": partial(_attention, window=10),
    "Attention that is not causal": partial(_attention, causal=False),
    "Attention between norms": _between_norms,
    "Attention twice over one cache": _sharing_a_cache,
    "SinkAttention": _with_sinks,
    "SinkAttention with a window": partial(_with_sinks, 10),
    "SpanAttention": _with_spans,
    "SpanAttention with a window": partial(_with_spans, 10),
    "LatentAttention": partial(_latent, 5, 96, 48, 16, 32),
    "LatentAttention with wide values": partial(_latent, 2, 64, 16, 16, 64),
    "LatentAttention in Q8_0, with a rank of 512": partial(_latent, 3, 512, 64, 64, 128, "Q8_0"),
    "SiLU": lambda: ops.SiLU(name="y", x=_embed()),
    "Sigmoid": lambda: ops.Sigmoid(name="y", x=_embed()),
    "GELU": lambda: ops.GELU(name="y", x=_embed()),
    "ErfGELU": lambda: ops.ErfGELU(name="y", x=_embed()),
    "ReLU": lambda: ops.ReLU(name="y", x=_embed()),
    "Clamp": lambda: ops.Clamp(name="y", x=_embed(), low=-0.5, high=1.25),
    "AddColumns": lambda: ops.AddColumns(name="y", x=_embed(), terms=_ramp(-2, 3, _WIDTH)),
    "Add": lambda: ops.Add(name="y", left=_embed(), right=_embed("z")),
    "Multiply": lambda: ops.Multiply(name="y", left=_embed(), right=_embed("z")),
    "Scale": lambda: ops.Scale(name="y", x=_embed(), factor=-2.5),
    "ScaleColumns": lambda: ops.ScaleColumns(name="y", x=_embed(), factors=_ramp(-2, 3, _WIDTH)),
    "ScaleByPosition": lambda: ops.ScaleByPosition(name="y", x=_embed(), beta=0.7, interval=6),
    "Softcap": lambda: ops.Softcap(name="y", x=_embed(), cap=1.5),
    "Concat": lambda: ops.Concat(name="y", left=_embed(), right=_embed("z", width=_HEAD)),
    "GatherColumns": lambda: ops.GatherColumns(name="y", x=_embed(), columns=np.arange(96, dtype=np.int32) ** 2 % 251),
    "PreviousRow": lambda: ops.PreviousRow(name="y", x=ops.PreviousRow(name="once", x=_embed())),
    "SelectRows": lambda: ops.SelectRows(name="y", x=_embed()),
    "Argmax": _argmax,
    **EXPERT_OPERATIONS,
    **RECURRENT_OPERATIONS,
}


def operation_checks() -> Iterator[tuple[str, Callable[[Subject], Support | None]]]:
    for name, build in _OPERATIONS.items():
        yield f"operation: {name}", partial(_compare, build)
    yield "operation: RoPE at large positions", _far_positions
    for name in ("Attention with grouped heads", "SinkAttention", "LatentAttention"):
        yield f"operation: {name.split()[0]} over a long context", partial(_long_context, _OPERATIONS[name])
    for size in (32, 64, 96, 128):
        yield f"operation: Attention with many heads of {size}", partial(_many_heads, size)
    yield "operation: Attention in blocks that held NaN", _soiled_blocks
    yield "operation: Attention whose old blocks are freed, beside one whose are not", _sliding
    for name in ("CausalConv", "GatedDelta", "Mamba2"):
        yield f"operation: {name} with tentative tokens", partial(rolls_back, RECURRENT_OPERATIONS[name])
        yield f"operation: {name} in slots that held NaN", partial(starts_afresh, RECURRENT_OPERATIONS[name])
    for name in WEIGHT_TYPES:
        yield f"weights: Embed in {name}", partial(_compare, partial(_embedded, name))
        yield f"weights: Linear in {name}", partial(_compare, partial(_linear, name, columns=3 * _WIDTH))
        yield f"weights: Experts in {name}", partial(_compare, partial(experts, (name, name, name)))


def _far_positions(subject: Subject) -> None:
    with paired(subject, Graph({"y": _OPERATIONS["RoPE"]()})) as pair:
        pair.reset(8192)
        pair.lengths.update({0: 8100, 1: 2501})  # where 16 bits no longer hold a position, nor an angle
        for counts in _STEPS:
            pair.advance(counts)


def _long_context(build: Callable[[], Node], subject: Subject) -> Support:
    graph = Graph({"y": build()})
    support = require_support(subject, graph)
    with paired(subject, graph, leeway=_leeway(graph)) as pair:
        pair.reset(2200)
        for counts in ([2100], *_STEPS):
            pair.advance(counts)
    return support


def _many_heads(size: int, subject: Subject) -> Support:
    """Enough rows to fill a large GPU, which may then choose another kernel."""
    keys, values = (_embed(name, width=8 * size) for name in "kv")
    cache = ops.KVWrite(name="kv", keys=keys, values=values, head_size=size)
    graph = Graph({"y": ops.Attention(name="y", queries=_embed(width=48 * size), cache=cache, scale=size**-0.5)})
    support = require_support(subject, graph)
    with paired(subject, graph) as pair:
        pair.advance([110, 2])
        pair.advance([1, 1])
    return support


def _sliding(subject: Subject) -> Support:
    whole = _attention()
    windowed = replace(whole, name="near", cache=replace(whole.cache, name="near kv"), window=70)
    graph = Graph({"y": whole, "near": windowed})
    support = require_support(subject, graph)
    with paired(subject, graph) as pair:
        pair.reset(512)
        for counts in ([190], *[[1]] * 4, [1, 140], *[[1, 1]] * 3, [130, 7], *[[1, 1]] * 3):
            pair.advance(counts)
    return support


def _soiled_blocks(subject: Subject) -> None:
    """A cancelled request may leave anything in its blocks, which lies beyond their next owner's length."""
    values = np.vstack([random_weight("x", VOCAB_SIZE, _WIDTH).to_float(), np.full(_WIDTH, np.nan)]).astype(np.float16)
    x = ops.Embed(
        name="x", table=Weight(name="x", type=WEIGHT_TYPES["F16"], shape=values.shape, storage=values.tobytes())
    )
    cache = ops.KVWrite(name="kv", keys=x, values=ops.SiLU(name="v", x=x), head_size=_HEAD)
    with paired(subject, Graph({"y": ops.Attention(name="y", queries=x, cache=cache, scale=0.02)})) as pair:
        pair.soil([96, 32, 32], token=VOCAB_SIZE)
        for counts in _STEPS:
            pair.advance(counts)


def _embedded(type_name: str) -> Node:
    return ops.Add(name="y", left=_embed(type_name=type_name), right=_embed("z"))


def _compare(build: Callable[[], Node], subject: Subject) -> Support:
    graph = Graph({"y": build()})
    support = require_support(subject, graph)
    with paired(subject, graph, leeway=_leeway(graph)) as pair:
        for counts in _STEPS:
            pair.advance(counts, rows=slice(None, None, 2))
        pair.advance([5], rows=slice(0))
    return support


def _leeway(graph: Graph) -> int:
    """Experts, latent attention and adapters are two products in a row."""
    return 2 if any(isinstance(node, ops.BaseExperts | ops.LatentAttention | ops.LoRA) for node in graph.nodes) else 1
