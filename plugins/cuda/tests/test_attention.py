"""The variants of attention in each kernel that can run them, and the fusion before it, against the NumPy backend."""

from dataclasses import replace

import numpy as np
import pytest

from runtime_core.graph import WEIGHT_TYPES, Graph, Weight, ops
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import VOCAB_SIZE, random_weight
from tests.support.shapes import attention, compare, embed, linear, norm, rope
from tests.support.sweeps import sweep


def as_kind(kind, plain, **more):
    return kind(name="y", queries=plain.queries, cache=plain.cache, scale=plain.scale, window=plain.window, **more)


def latent(heads, rank=512, rotated=64, type_name="F16", size=32):
    return ops.LatentAttention(
        name="y",
        queries=embed(heads * size, "q"),
        rotated_queries=embed(heads * rotated, "rotated q"),
        latent=embed(rank, "latent"),
        rotated_key=embed(rotated, "rotated k"),
        key_up=random_weight("key_up", heads * rank, size, type_name=type_name, spread=rank**-0.5),
        value_up=random_weight("value_up", heads * 24, rank, type_name=type_name, spread=rank**-0.5),
        scale=0.15,
    )


@pytest.mark.parametrize(("head_size", "kernel"), [(32, "attend_wide_32"), (288, "merge_deep")])
def test_a_sink_counts_once_however_the_keys_are_split(head_size, kernel, machine):
    """The sinks weigh about as much as all of the keys."""
    machine.cards[0].processors = 8
    sinks = random_weight("sinks", 4, type_name="F32", mean=6)
    node = as_kind(ops.SinkAttention, attention(head_size, 4, 2), sinks=sinks)
    compare(Subject("cuda", tolerance=0.01), node, steps=[[150], [1], [1, 1], [3, 1]])
    assert machine.kernels[kernel]


@pytest.mark.parametrize(("head_size", "window", "kernel"), [(32, 40, "attend_wide_32"), (512, None, "attend_512")])
def test_one_graph_serves_spans_and_causal_sequences(head_size, window, kernel, machine):
    """The flag is a kernel's result here, and it moves from one sequence to the other."""
    machine.cards[0].processors = 2
    flags = iter(
        np.repeat(each, [35, 25])[:, None].astype(np.float32) for each in [(1, 0), (0, 0), (0, 1)] for _ in "ab"
    )
    two_way = ops.ReLU(name="two_way", x=ops.Input(name="flags", columns=1, from_positions=lambda _: next(flags)))
    node = as_kind(ops.SpanAttention, attention(head_size, 2, 1, window=window), two_way=two_way)
    compare(Subject("cuda", tolerance=0.01), node, steps=[[35, 25]] * 3)
    assert machine.kernels[kernel]
    assert (machine.calls["graphInstantiate"], machine.calls["graphLaunch"]) == (1, 2)


@pytest.mark.parametrize(("head_size", "settings"), [(72, {"causal": False}), (512, {}), (258, {"window": 150})])
def test_the_heads_of_towers_and_of_gemma_4_over_a_split_context(head_size, settings, machine):
    steps = [[170], [1], [1, 2]]
    compare(Subject("cuda", tolerance=0.005), attention(head_size, 2, 2, **settings), steps=steps)


LATENTS = [(20, "Q4_0", 150), (128, "BF16", 18)]


@pytest.mark.parametrize(("heads", "type_name", "prompt"), sweep(LATENTS, usually=LATENTS[:1]))
def test_latent_attention_in_its_real_sizes(heads, type_name, prompt, machine):
    with paired(Subject("cuda", tolerance=0.015), Graph({"y": latent(heads, type_name=type_name)})) as pair:
        for counts in ([prompt], [1, 1], [1, 1], [9, 2]):
            pair.advance(counts)
        assert pair.runner.program.block_bytes == {"y": 32 * 576 * 2}
    assert machine.calls["graphLaunch"]


def test_latent_attention_in_blocks_that_held_nan(machine):
    node = latent(3, rank=40, rotated=6, size=8)
    table = np.vstack([node.latent.table.to_float(), np.full(40, np.nan)]).astype(np.float16)
    soiled = Weight(name="latent", type=WEIGHT_TYPES["F16"], shape=table.shape, storage=table.tobytes())
    x = ops.Embed(name="x", table=soiled)
    node = node.with_inputs({each: linear(each.name, x, each.width) for each in node.inputs})
    with paired(Subject("cuda", tolerance=0.005), Graph({"y": node})) as pair:
        pair.soil([64, 32], token=VOCAB_SIZE)
        pair.advance([35, 2])
    assert machine.kernels["attend_latent"]


@pytest.mark.parametrize("sizes", [{"rank": 20}, {"rank": 520}, {"rotated": 96}], ids=str)
def test_latent_attention_that_the_kernel_cannot_take_is_decomposed(sizes, machine):
    compare(Subject("cuda", tolerance=0.005), latent(2, **sizes), steps=[[3]])
    assert not machine.kernels["attend_latent"]


def sharing_a_cache(turns=None):
    """Two layers of Gemma 4, of which the second has no keys and values of its own."""

    def rotated(name, x, width):
        normed = norm(linear(name, x, width), 16, f"{name} norm")
        return ops.Rotary(name=f"{name} rope", x=normed, turns=turns) if turns else rope(normed, 16)

    x = embed(32)
    values = norm(linear("v", x, 32), 16, "v norm")
    cache = ops.KVWrite(name="kv", keys=rotated("k", x, 32), values=values, head_size=16)
    first = ops.Attention(name="first", queries=rotated("q", x, 64), cache=cache, scale=0.2)
    return replace(first, name="y", queries=rotated("later q", first, 64), window=9)


@pytest.mark.parametrize("turns", [None, embed(16, "turns")], ids=["RoPE", "Rotary"])
def test_norms_and_rotations_are_one_kernel_for_each_reader_of_a_cache(turns, machine):
    compare(Subject("cuda", tolerance=0.005), sharing_a_cache(turns), steps=[[11, 2], [1, 1]])
    assert [machine.kernels[name] for name in ("finish_heads", "rms_norm", "rope", "rotary", "write_kv")] == [
        4,
        0,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize("outputs", [["keys"], ["values"], ["keys", "values"]], ids=str)
def test_keys_and_values_that_a_later_part_needs_are_outputs_too(outputs, machine):
    for node in (sharing_a_cache(), attention(16, 2, 1)):
        crossing = [getattr(node.cache, name) for name in outputs]
        compare(Subject("cuda", tolerance=0.005), node, *crossing, steps=[[11, 2], [1, 1]])
