"""Attention beyond what the conformance suite reaches."""

from dataclasses import fields, replace

import numpy as np
import pytest

from runtime_core.graph import Graph, ops
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import random_weight
from runtime_core_openvino.vendor import ov
from tests.support.shapes import attention, compare

SUBJECT = Subject("openvino:CPU")


@pytest.mark.parametrize("window", [None, 5, 40])
def test_steps_longer_and_shorter_than_the_window_compiled_and_from_the_disk_cache(window, empty_cache):
    both_ways = attention(16, 4, 2, causal=False, window=window)
    causal = replace(both_ways, name="causal", causal=True, cache=replace(both_ways.cache, name="causal kv"))
    for _ in range(2):
        compare(SUBJECT, both_ways, causal, steps=[[125], [1], [4, 1, 20], [1, 1], [38, 2]])
    assert len(empty_cache.entries()) == 1


@pytest.mark.parametrize(("head_size", "causal"), [(72, False), (512, True)])
def test_the_heads_of_a_tower_and_of_gemma_4(head_size, causal):
    compare(SUBJECT, attention(head_size, 2, 1, causal=causal), steps=[[70], [1], [1, 3]])


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_readers_of_every_kind_share_one_cache_compiled_and_from_the_disk_cache(shapes, monkeypatch):
    plain = attention(16, 4, 2)
    shared = {each.name: getattr(plain, each.name) for each in fields(ops.BaseAttention)}
    sinks = random_weight("sinks", 4, type_name="F32", mean=2)
    in_prefill = ops.Input(name="two_way", columns=1, from_positions=lambda at: np.full((len(at), 1), at[0] == 0, "f"))
    readers = [
        plain,
        ops.SinkAttention(**shared | {"name": "with sinks", "window": 5}, sinks=sinks),
        ops.SpanAttention(**shared | {"name": "with spans"}, two_way=in_prefill),
    ]
    graph = Graph({node.name: node for node in readers} | {"again": plain})
    for _ in range(2):
        with paired(Subject("openvino:CPU", backend_options={"shapes": shapes}), graph) as pair:
            for counts in ([40], [1], [3, 9], [1, 1]):
                pair.advance(counts)
            assert sum(pair.runner.program.block_bytes.values()) == pair.device.kv_layout.block_bytes(plain.cache)
        monkeypatch.setattr(ov.Core, "compile_model", lambda *arguments: pytest.fail("it was compiled again"))
