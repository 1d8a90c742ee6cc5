"""Latent attention: its cache holds each token once, in every KV type."""

from dataclasses import replace

import numpy as np
import pytest

from plugins.cpu.tests.test_arithmetic import loaded, options  # noqa: F401
from runtime_core.graph import Graph, ops
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import random_tokens, random_weight
from tests.support.shapes import compare, embed

TOLERANCES = {"q16": 1e-3, "q8_0": 0.04, "f16": 2e-3, "f32": 1e-5}


def latent_attention(heads, rank, rotated, *, value_size=16, key_spread=1):
    return ops.LatentAttention(
        name="y",
        queries=embed(heads * 24, "q"),
        rotated_queries=embed(heads * rotated, "rotated q", spread=1 / key_spread),
        latent=embed(rank, "latent"),
        rotated_key=embed(rotated, "rotated k", spread=key_spread),
        key_up=random_weight("key_up", heads * rank, 24, spread=rank**-0.5),
        value_up=random_weight("value_up", heads * value_size, rank, spread=rank**-0.5),
        scale=(24 + rotated) ** -0.5,
    )


def subject(kv_type, given):
    given = given | {"kv_type": kv_type}
    return Subject("cpu", backend_options=given, tolerance=TOLERANCES[kv_type], native=[ops.LatentAttention])


@pytest.mark.parametrize("kv_type", TOLERANCES)
def test_a_rotated_key_a_hundred_times_as_large_does_not_swamp_the_latent(kv_type, options):  # noqa: F811
    node = latent_attention(3, 80, 10, key_spread=100)
    compare(subject(kv_type, options), node, steps=[[255], [1], [1, 1], [9, 40]], context=512)


@pytest.mark.parametrize(("heads", "kv_type"), [(20, "q16"), (20, "q8_0"), (128, "q16")])
def test_the_sizes_of_real_models(heads, kv_type):
    compare(subject(kv_type, {}), latent_attention(heads, 512, 64), steps=[[3], [1, 1], [63]])


@pytest.mark.parametrize(("kv_type", "nbytes"), [("q16", 1160), ("q8_0", 584), ("f16", 1152)])
def test_a_token_is_cached_once(kv_type, nbytes):
    with loaded(latent_attention(2, 512, 64), {"kv_type": kv_type}) as (_, program):
        assert program.block_bytes == {"y": nbytes * program.block_size}


def test_results_do_not_depend_on_chunks_neighbours_or_threads():
    tokens, node, results = random_tokens(600), latent_attention(5, 48, 16), set()
    for chunk, neighbour, threads in ((600, 0, 1), (1, 0, 2), (7, 1, 3), (250, 33, 64)):
        with loaded(node, {}, threads) as (run, _):
            others = [[5] * neighbour] if neighbour else []
            results.add(b"".join(run(tokens[at : at + chunk], *others).tobytes() for at in range(0, 600, chunk)))
    assert len(results) == 1


@pytest.mark.parametrize("kv_type", ["q16", "f16"])
def test_blocks_that_held_nan_spoil_nothing(kv_type):
    node = latent_attention(2, 32, 16)
    rows = embed(48).table.to_float().astype("f2")
    table = replace(embed(48).table, shape=(len(rows) + 1, 48), storage=rows.tobytes() + b"\xff" * 96)
    x = ops.Embed(name="x", table=table)
    latent, key = (
        ops.GatherColumns(name=str(part), x=x, columns=np.array(part, np.int32)) for part in (range(32), range(32, 48))
    )
    queries = {"queries": x, "rotated_queries": latent}
    with paired(subject(kv_type, {}), Graph({"y": replace(node, latent=latent, rotated_key=key, **queries)})) as pair:
        pair.soil([90, 30], token=len(rows))
        for counts in ([3], [1, 1], [66, 2]):
            pair.advance(counts)


def test_heads_that_are_not_whole_panels_are_decomposed():
    compare(Subject("cpu"), latent_attention(2, 34, 8, value_size=6))
