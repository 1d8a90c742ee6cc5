"""Sizes and fusions that the conformance suite does not reach, for the backends that have kernels of their own."""

from functools import partial

import numpy as np

from runtime_core.graph import WEIGHT_TYPES, Graph, ops
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import VOCAB_SIZE, random_weight

STEPS = ([3], [1, 1], [11, 1, 2], [37])
# Every linear type, and one of the codebook types for each of their kernels.
KERNEL_TYPES = [*(name for name, kind in WEIGHT_TYPES.items() if not kind.is_codebook), "IQ4_NL", "IQ4_XS", "IQ2_XS"]


def embed(width, name="x", **settings):
    return ops.Embed(name=name, table=random_weight(name, VOCAB_SIZE, width, **settings))


def linear(name, x, width, type_name="F16", *, bias=False):
    weight = random_weight(name, width, x.width, type_name=type_name, spread=x.width**-0.5)
    return ops.Linear(name=name, x=x, weight=weight, bias=random_weight(f"{name} bias", width) if bias else None)


def norm(x, size=None, name="norm"):
    return ops.RMSNorm(name=name, x=x, gain=random_weight(name, size or x.width, mean=1, spread=0.2), epsilon=1e-5)


def rope(x, head_size):
    return ops.RoPE(name=f"{x.name} rope", x=x, frequencies=np.geomspace(1, 1e-3, head_size // 2, dtype=np.float32))


def attention(head_size, heads, kv_heads, **settings):
    x = norm(embed(32))
    queries = rope(linear("q", x, heads * head_size, bias=True), head_size)
    keys = rope(linear("k", x, kv_heads * head_size, bias=True), head_size)
    values = linear("v", x, keys.width, "Q8_0" if head_size > 16 else "BF16", bias=True)  # rounding swamps a short row
    cache = ops.KVWrite(name="kv", keys=keys, values=values, head_size=head_size)
    return ops.Attention(name="y", queries=queries, cache=cache, scale=head_size**-0.5, **settings)


def compare(subject, *outputs, steps=STEPS, context=256):
    """With the NumPy backend."""
    with paired(subject, Graph({node.name: node for node in outputs})) as pair:
        pair.reset(context)
        for counts in steps:
            pair.advance(counts)


def _head_size(size, subject):
    compare(subject, attention(size, 2, 1))


def _group(heads, kv_heads, subject):
    compare(subject, attention(8, heads, kv_heads), steps=[*STEPS, [1] * 5, [5, 3]])


def _long_context(causal, window, subject):
    steps = [[125], [1], [1], [1], [1], [560], [1], [1, 1], [8], [8], [2, 40]]
    compare(subject, attention(16, 2, 1, causal=causal, window=window), steps=steps, context=1024)


def _odd_matrix(columns, rows, subject):
    x = embed(columns)
    residual = ops.Add(name="sum", left=embed(rows, "z"), right=linear("b", ops.SiLU(name="s", x=x), rows, "BF16"))
    compare(subject, linear("a", norm(x), rows, bias=True), residual, steps=[[3], [40]] if rows > 1 else [[1]])


def _gate(type_name, subject):
    x = norm(embed(1280 if WEIGHT_TYPES[type_name].block_size > 32 else 1184))
    gate, up = (linear(name, x, 44, type_name, bias=name == "gate") for name in ("gate", "up"))
    compare(subject, ops.Multiply(name="y", left=up, right=ops.GELU(name="active", x=gate)), steps=[[1], [9], [33]])


def _vit_mlp(width, is_read_too, subject):
    """A backend may fuse the norm and the activation into the products, unless something else reads them."""
    gain, bias = (random_weight(name, width, type_name="F32", mean=1, spread=0.2) for name in ("gain", "bias"))
    normed = ops.LayerNorm(name="normed", x=embed(width, mean=3), gain=gain, bias=bias, epsilon=1e-5)
    up = linear("up", normed, 75, bias=True)
    clamped = ops.Clamp(name="clamped", x=linear("beside", normed, 20, "BF16"), low=-1, high=2)
    down = linear("y", ops.GELU(name="active", x=up), width)
    compare(subject, down, clamped, *([normed, up] if is_read_too else []), steps=[[1], [9], [46]])


def _mamba(subject):
    heads, head_size, state_size = 4, 21, 7
    vectors = {"rate": -0.5, "bias": -2, "skip": 0}
    weights = {
        name: random_weight(name, heads, type_name="F32", mean=mean, spread=0.1) for name, mean in vectors.items()
    }
    xbc = embed(heads * head_size + 4 * state_size)
    compare(subject, ops.Mamba2(name="y", xbc=xbc, dt=embed(heads, "dt"), groups=2, state_size=state_size, **weights))


def _two_caches(subject):
    x, outputs = norm(embed(64)), []
    for name in "ab":
        keys, values = rope(linear(f"{name} k", x, 16), 8), linear(f"{name} v", x, 16, "Q4_1")
        cache = ops.KVWrite(name=f"{name} kv", keys=keys, values=values, head_size=8)
        queries = rope(norm(linear(f"{name} q", x, 32), 8, f"{name} norm"), 8)
        outputs.append(ops.Attention(name=name, queries=queries, cache=cache, scale=0.3))
    compare(subject, *outputs)


def _scaled_residual(factor, subject):
    compare(subject, linear("y", norm(ops.Scale(name="scaled", x=embed(64), factor=factor)), 24))


SHAPES = {
    **{f"a head of {size}": partial(_head_size, size) for size in (2, 20, 40, 80, 96, 128, 160, 256, 512)},
    **{f"{a} heads on {b}": partial(_group, a, b) for a, b in ((3, 3), (6, 2), (7, 1), (16, 1), (35, 1))},
    **{
        f"a long context, {causal=}, {window=}": partial(_long_context, causal, window)
        for causal in (True, False)
        for window in (None, 1, 33, 300)
    },
    **{f"{b} rows of {a}": partial(_odd_matrix, a, b) for a, b in ((1, 1), (7, 9), (130, 17), (136, 33), (2304, 8))},
    **{f"a gate in {name}": partial(_gate, name) for name in KERNEL_TYPES},
    "a ViT's MLP with BF16": partial(_vit_mlp, 300, False),
    "a ViT's MLP with BF16, whose values are all read": partial(_vit_mlp, 37, True),
    "Mamba-2 with odd sizes": _mamba,
    "six products of one source, with two caches": _two_caches,
    **{f"a residual stream of {factor:g}": partial(_scaled_residual, factor) for factor in (1e-2, 1e6)},
}
