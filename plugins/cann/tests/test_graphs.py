"""Captured graphs: what a replay costs, what it must not freeze, and what happens when there can be none."""

import numpy as np
import pytest

from plugins.cann.tests.small_graphs import POOLS, attention, compared, decode, embed
from plugins.cann.tests.standin.control import NOT_SUPPORTED, OUT_OF_STREAMS
from runtime_core import LLM
from runtime_core.graph import ops
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired_model
from runtime_core.testing.recurrent import RECURRENT_OPERATIONS
from runtime_core_cann.lowering import layout

MEMORY_CALLS = ("aclrtMalloc", "aclrtMallocPhysical", "aclrtReserveMemAddress", "aclrtFree", "aclrtUnmapMem")


def several_shapes(pair):
    for sequences in (1, 2, 4, 8, 1):
        decode(pair, 3, sequences)


@pytest.mark.parametrize("graphs", ["on", "off"])
@pytest.mark.parametrize("pool", POOLS)
def test_a_warm_decode_step_allocates_nothing_and_is_one_launch(npu, pool, graphs):
    counted = (*MEMORY_CALLS, "aclmdlRIExecuteAsync", "aclrtMemcpy", "operator launches")
    with paired_model(Subject("cann"), pool=pool, graphs=graphs) as pair:
        pair.advance([9])
        decode(pair, 3)
        before = [npu[name] for name in counted]
        decode(pair, 10)
        *memory, replays, copies, launches = (npu[name] - was for name, was in zip(counted, before, strict=True))
    assert not any(memory)
    assert copies == 20
    assert (replays, bool(launches)) == ((10, False) if graphs == "on" else (0, True))


@pytest.mark.parametrize("settings", [{}, {"window": 10}, {"causal": False}], ids=str)
def test_replays_follow_lengths_within_and_across_buckets(npu, settings):
    with compared(attention(**settings)) as pair:
        pair.advance([105, 3, 60])
        pair.grow()
        for _ in range(12):
            pair.advance([3, 1, 2])  # as when drafts are verified
        assert pair.device.cache.stats()["compiles"] == 2
        assert pair.device.cache.stats()["hits"] == 8


@pytest.mark.parametrize("build", [attention, RECURRENT_OPERATIONS["GatedDelta"]], ids=["KV", "recurrent state"])
def test_a_graph_outlives_growth_in_place(npu, build):
    with compared(build(), pool="vmm") as pair:
        decode(pair, 3)
        before = pair.runner.kv.state
        for _ in range(3):
            pair.grow()
            decode(pair, 3)
            pair.advance([0, 1])  # a new sequence, in the new memory
            del pair.lengths[1]
        assert (pair.runner.kv.state.blocks, pair.runner.kv.state.slots) > (before.blocks, before.slots)
        assert pair.device.cache.stats()["compiles"] == 1


def test_kv_that_outgrows_its_stated_size_is_captured_again(npu, monkeypatch):
    monkeypatch.setattr(layout, "LEAST_EXTENT", 1)
    with compared(attention(), pool="vmm") as pair:
        decode(pair, 3)
        pair.grow()
        pair.advance([5] * 8)
        for sequence in range(8):
            pair.advance([0] * sequence + [1])
        assert pair.device.cache.stats()["compiles"] == 2


def test_attention_reads_kv_in_place_and_only_within_its_window(npu):
    with compared(attention(window=100), graphs="off") as pair:
        pair.reset(1024)
        pair.advance([760])
        for _ in range(12):  # across the end of a block
            before = npu["KV slots read"], npu["aclnnIndexSelect"]
            decode(pair, 1)
            assert (npu["KV slots read"], npu["aclnnIndexSelect"]) == (before[0] + 256, before[1] + 3)  # q, k and v


def test_a_step_uploads_neither_embeddings_nor_rope_tables(npu):
    node = ops.RoPE(name="y", x=embed(width=256, type_name="Q4_K"), frequencies=np.geomspace(1, 1e-4, 64, dtype="f4"))
    with compared(node) as pair:
        pair.advance([9])
        plan = pair.runner.program.plan(layout.Layout.exact(pair.last_step), layout.LEAST_EXTENT)
        assert sum(tensor.nbytes for tensor, _ in plan.feeds.values()) == 9 * (4 + 4)  # a token and its position


def test_a_mixed_batch_is_not_padded_to_its_longest_sequence(npu):
    with compared(attention()) as pair:
        for _ in range(3):
            pair.advance([1, 1, 1, 30])
        assert pair.device.cache.stats()["compiles"] == 0


def test_llama_cpps_capacity_bounds_the_entries_unless_ours_is_given(npu, monkeypatch):
    monkeypatch.setenv("GGML_CANN_GRAPH_CACHE_CAPACITY", "2")
    for options, entries in (({}, 2), ({"graph_cache_entries": 3}, 3)):
        with compared(attention(), **options) as pair:
            pair.advance([1] * 8)
            several_shapes(pair)
            assert npu["graphs"] == entries


def test_the_bytes_are_bounded(npu):
    with compared(attention(), graph_cache_bytes=25_000) as pair:
        pair.advance([1] * 8)
        held = pair.device.pool.stats()["used_bytes"]
        several_shapes(pair)
        assert pair.device.cache.stats()["evictions"]
        assert 0 < pair.device.pool.stats()["used_bytes"] - held == pair.device.cache.nbytes <= 25_000


def test_when_streams_run_out_graphs_are_evicted(npu, caplog):
    with compared(attention()) as pair:
        npu["most streams"] = 4
        pair.advance([1] * 8)
        several_shapes(pair)
        assert npu["graphs"] == pair.device.cache.max_entries == 2
    assert caplog.text.count("ran out of streams") == 1


@pytest.mark.parametrize("code", [NOT_SUPPORTED, OUT_OF_STREAMS, 507903])
def test_without_capture_steps_run_uncaptured_and_it_is_said_once(npu, caplog, code):
    if code == 507903:
        npu["captures are invalidated"] = 1
    else:
        npu.fail("aclmdlRICaptureBegin", code)
    with compared(attention()) as pair:
        several_shapes(pair)
        assert pair.device.cache.stats()["entries"] == 0
    assert caplog.text.count(f"failed with code {code}") == 1


def test_an_operator_that_fails_in_a_capture_ends_it(npu, caplog):
    with compared(attention()) as pair:
        decode(pair, 1)
        npu.fail("aclnnFusedInferAttentionScoreV2GetWorkspaceSize", 561002, after=1, times=1)
        decode(pair, 3)
    assert "could not be captured (aclnnFusedInferAttentionScoreV2GetWorkspaceSize failed" in caplog.text


@pytest.mark.parametrize("npu", ["old"], indirect=True)
def test_an_old_toolkit_without_capture_or_virtual_memory(npu, model, check_answer, caplog):
    with LLM(model, device="cann") as llm:
        check_answer(llm)
        assert npu["allocations"]
    assert "this CANN toolkit lacks aclmdlRICaptureBegin" in caplog.text
