"""Capture, replay and the bounds of the graph cache."""

import logging
from collections import Counter
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from runtime_core import LLM
from runtime_core.formats import open_checkpoint
from runtime_core.graph import CANDIDATES, LOGITS, WEIGHT_TYPES, Graph, Step, Weight, ops
from runtime_core.models import DecoderConfig, build_decoder
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import random_tokens, random_weight
from tests.support.shapes import embed, linear
from tests.support.sweeps import sweep
from tests.support.workload import Workload

GREEDY = {"temperature": 0, "ignore_eos": True}


def model_pair(path, **options):
    checkpoint = open_checkpoint(path)
    logits = build_decoder(DecoderConfig.read(checkpoint), checkpoint).outputs[LOGITS]
    return paired(Subject("cuda"), Graph({LOGITS: logits}), **options)


def counts(pair, *names):
    return tuple(pair.device.cache.stats()[name] for name in names)


def test_steps_of_1_4_and_8_tokens_each_keep_a_graph(machine, narrow):
    with model_pair(narrow) as pair:
        pair.reset(1024)
        for tokens in [1, 4, 8] * 2:
            pair.advance([tokens])
        warm = machine.calls["graphLaunch"]
        for tokens in [1, 8] * 100 + [1, 4, 8, 3, 7]:
            pair.advance([tokens])
        assert machine.calls["graphLaunch"] - warm == 205
        assert counts(pair, "entries", "compiles", "evictions") == (3, 3, 0)


def test_a_decode_step_is_one_launch_and_one_synchronisation(machine, narrow):
    with model_pair(narrow) as pair:
        for tokens in (9, 1, 1):
            pair.advance([tokens])
        before = machine.calls.copy()
        for _ in range(50):
            pair.advance([1])
        made = machine.calls - before
        del made["setDevice"]
        assert made == Counter(graphLaunch=50, streamSynchronize=50)


def test_all_inputs_are_uploaded_in_one_copy(machine):
    """Their places depend on the step's shape, and a projection reads one directly."""
    inputs = [ops.Input(name=f"given {width}", columns=width) for width in (8, 1, 5, 24)]
    x = reduce(lambda x, given: ops.Concat(name=f"with {given.name}", left=x, right=given), inputs, embed(8))
    selected = ops.Input(name="selected", columns=x.width, only_selected_rows=True)
    y = ops.Add(name="y", left=ops.SelectRows(name="rows", x=x), right=selected)
    outputs = {"y": y, "product": linear("product", inputs[3], 8), "unchanged": inputs[2]}
    with paired(Subject("cuda", tolerance=0.003), Graph(outputs)) as pair:
        for counts in ([3], [1, 1], [3], [20, 1], [1, 1], [4]):
            pair.advance(counts, rows=slice(None, None, 2))
        machine.calls.clear()
        pair.advance([50])
        assert machine.calls["memcpyAsync"] == 1 + len(outputs)


def test_a_layer_is_five_kernels(machine, narrow):
    with LLM(narrow, device="cuda", backend_options={"graphs": "off"}) as llm:
        before = machine.calls["launch"]
        llm.generate([1], max_tokens=1, **GREEDY)
        # Beside them: the embedding, two selections of rows, the head and its argmax. In this model one gate and its
        # partner differ in type in each layer, which leaves the activation and the product to kernels of their own.
        assert machine.calls["launch"] - before == 2 * 5 + 5 + 2 * 2


def test_a_shape_that_never_recurs_leaves_nothing_and_a_long_prefill_is_never_captured(machine, narrow):
    with LLM(narrow, device="cuda", prefix_cache_tokens=0) as llm:
        for tokens in (1, 2, 4, 8, 16, 32, 130, 130, 130):
            llm.logits(random_tokens(tokens), last=1)
        assert [llm.stats()["graph_cache"][name] for name in ("entries", "bytes", "uncached")] == [0, 0, 9]
    assert not machine.calls["streamBeginCapture"]


@pytest.mark.parametrize(("sequences", "tokens"), [(33, 1), (5, 8), (60, 5)])
def test_large_batches_are_captured_too(sequences, tokens, machine, narrow):
    prompts = [random_tokens(tokens, seed) for seed in range(sequences)]
    with LLM(narrow, device="cuda", ctx_size=32) as llm, LLM(narrow, device="numpy") as alone:
        for _ in range(2):
            results = llm.generate_batch(prompts, max_tokens=1, logprobs=0)
        expected = alone.generate_batch(prompts, max_tokens=1, logprobs=0)
    best = [[result.logprobs[0].logprob for result in side] for side in (results, expected)]
    assert best[0] == pytest.approx(best[1], abs=0.02)
    assert (machine.calls["graphLaunch"], machine.calls["gemmEx"]) == (1, 0)


def test_a_long_prompt_among_many_short_ones_is_a_long_prefill(machine, narrow):
    with LLM(narrow, device="cuda", prefix_cache_tokens=0) as llm:
        for _ in range(2):
            llm.generate_batch([random_tokens(120), *([token] for token in range(20))], max_tokens=1)
    assert not machine.calls["streamBeginCapture"]


@pytest.mark.parametrize(
    ("capability", "driver", "option", "overlaps"),
    [
        ((9, 0), 12030, "on", True),
        ((8, 9), 13000, "on", False),
        ((9, 0), 12020, "on", False),
        ((9, 0), 13000, "off", False),
    ],
)
def test_all_but_a_graphs_first_kernel_start_early_where_they_can(
    capability, driver, option, overlaps, machine, narrow, monkeypatch
):
    from runtime_core_cuda.vendor import discovery

    machine.cards[0].capability, machine.driver_version = capability, driver
    monkeypatch.setattr(discovery, "_check_libraries", lambda: None)  # which would want those of CUDA 12
    with LLM(narrow, device="cuda", prefix_cache_tokens=0, backend_options={"dependent_launch": option}) as llm:
        assert (llm.logits([5]) == llm.logits([5])).all()
    assert machine.calls["cuLaunchKernelEx"] == overlaps * (machine.kernels.total() // 2 - 1)


@pytest.mark.parametrize("device", ["cuda", "numpy=1,cuda"])
def test_top_k_sampling_on_the_device_picks_what_the_host_would(device, machine, narrow):
    options = {"max_tokens": 12, "temperature": 3, "top_k": 127, "top_p": 0.95, "seed": 1, "ignore_eos": True}
    with LLM(narrow, device=device) as llm:
        on_the_host = llm.generate([5], logprobs=0, **options)
        assert not machine.kernels["top_k"]
        assert llm.generate([5], **options).token_ids == on_the_host.token_ids
        assert machine.kernels["top_k"]


def test_top_k_with_ties_and_with_a_value_that_is_not_finite(machine):
    table = np.random.default_rng(0).integers(-9, 9, (3, 2000)).astype(np.float16)
    table[1] = -1
    table[2, 1234] = -np.inf
    weight = Weight(name="x", type=WEIGHT_TYPES["F16"], shape=table.shape, storage=table.tobytes())
    graph = Graph({LOGITS: ops.Embed(name="x", table=weight)})
    with paired(Subject("cuda"), graph) as pair:
        step = replace(Step.padding(graph, 3), tokens=np.arange(3, dtype=np.int32), outputs=(CANDIDATES,))
        *rows, spoilt = pair.runner.run(step)[CANDIDATES]
    for row, (values, ids) in zip(table, rows, strict=False):
        assert (row[ids.astype(int)] == values).all()
        assert (sorted(values), len(set(ids))) == (sorted(row)[-128:], 128)
    assert np.isnan(spoilt).any()


@pytest.mark.parametrize(("pool", "captures"), [("vmm", 1), ("buffer", 2), ("priority", 2)])
def test_kv_that_moves_is_captured_again_and_kv_that_grows_in_place_is_not(pool, captures, machine, narrow):
    with model_pair(narrow, pool=pool) as pair:
        for _ in range(2):
            for _ in range(3):
                pair.advance([1])
            assert len(machine.held("graph")) == 1
            pair.grow()
        assert counts(pair, "compiles") == (captures,)


def test_a_graph_without_kv_does_not_outlive_its_input_buffers(machine):
    graph = Graph({"y": ops.SiLU(name="y", x=ops.Embed(name="x", table=random_weight("x", 320, 8)))})
    with paired(Subject("cuda"), graph) as pair:
        for context, tokens in ((64, 1), (128, 2), (64, 1)):
            pair.reset(context)
            pair.advance([tokens])
            pair.advance([tokens])
        assert counts(pair, "compiles") == (3,)


def test_a_replay_changes_no_bit(machine, narrow):
    logits = []
    for graphs in ("on", "off"):
        with LLM(narrow, device="cuda", prefix_cache_tokens=0, backend_options={"graphs": graphs}) as llm:
            logits += [llm.logits(random_tokens(7)).tobytes() for _ in range(3)]
    assert len(set(logits)) == 1
    assert machine.calls["graphLaunch"] == 2


@pytest.mark.parametrize("call", ["streamBeginCapture", "launch", "cuLaunchKernelEx", "graphInstantiate"])
def test_a_failed_capture_runs_uncaptured(call, machine, narrow, caplog):
    with model_pair(narrow) as pair:
        pair.advance([1])
        machine.fail(call, after=3 * (call == "cuLaunchKernelEx"))
        for _ in range(4):
            pair.advance([1])
        assert counts(pair, "entries", "uncached") == (0, 5)
        for _ in range(3):
            pair.advance([2])
        assert counts(pair, "entries", "hits") == (1, 1)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "could not be captured (the GPU has no memory" in warning


@pytest.mark.parametrize("hundreds", sweep([3, 10], usually=[3]))
def test_many_varied_requests_stay_within_the_bound(hundreds, machine, narrow):
    bound, most = 5 * 2**20, 0
    options = {"graph_cache_bytes": bound}
    with LLM(narrow, device="cuda", ctx_size=40, backend_options=options) as llm, LLM(narrow, device="numpy") as alone:
        workload = Workload(llm)
        for size in [1, 2, 3, 4, 5, 10, 25, 50] * hundreds:
            workload.wave(size)
            most = max(most, sum(graph.nbytes for graph in machine.held("graph")))
            assert most <= bound
            assert llm.stats()["graph_cache"]["bytes"] <= bound
        answered = [(prompt, tokens) for prompt, tokens in workload.greedy if tokens]
        assert len(answered) > 10
        for prompt, tokens in answered:
            logits = alone.logits(prompt + tokens[:-1], last=len(tokens))
            assert (logits.max(axis=1) - logits[range(len(tokens)), tokens]).max() < 0.02
        stats = llm.stats()["graph_cache"]
    assert workload.outcomes.total() == 100 * hundreds
    assert "failed" not in workload.outcomes
    assert stats["evictions"] > 10
    assert most > bound / 2
