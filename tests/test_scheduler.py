"""The way of a step through the hooks."""

import contextlib
import dataclasses
import logging
import threading

import numpy as np
import pytest

from runtime_core import LLM, TRACE, DeviceError, OptionError
from runtime_core.backend import Limits, Reuse, State, Verdict, host_view, rebind_if_changed
from runtime_core.graph import ops
from runtime_core.scheduler.validation import validate_step
from tests.support.tiny import VOCAB_SIZE, random_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_every_step_goes_through_key_cache_and_reuse_check_on_one_thread(tiny, probe):
    with LLM(tiny, device="probe") as llm:
        llm.generate([5, 6], max_tokens=3, **GREEDY)
        counters = llm.stats()["graph_cache"]
    assert probe.calls == [
        "load_graph",
        *("graph_key", "compile_graph", "run"),
        *("graph_key", "check_reuse", "run") * 2,
        *("close executable", "close program"),
    ]
    assert counters == {
        "entries": 1,
        "bytes": 0,
        "hits": 2,
        "misses": 1,
        "rebinds": 0,
        "compiles": 1,
        "evictions": 0,
    } | {"uncached": 0}
    assert len(probe.threads) == 1
    assert threading.current_thread() not in probe.threads


def test_a_rebuild_closes_the_old_executable_first_and_logs_the_reason(tiny, probe, caplog):
    probe.verdict = Reuse(verdict=Verdict.REBUILD, reason="the moon moved")
    with caplog.at_level(logging.INFO, "runtime_core"), LLM(tiny, device="probe") as llm:
        llm.generate([5], max_tokens=2, **GREEDY)
    assert probe.calls[4:9] == ["graph_key", "check_reuse", "close executable", "compile_graph", "run"]
    assert "the moon moved" in caplog.text


def test_the_cache_is_bounded_and_closes_what_it_evicts(tiny, probe):
    probe.key = lambda step: len(step.tokens)
    with LLM(tiny, device="probe") as llm:
        for length in (1, 2, 3, 4, 1, 5, 1):
            llm.logits([5] * length)
        counters = llm.stats()["graph_cache"]
        assert (counters["entries"], counters["compiles"], counters["evictions"]) == (4, 5, 1)
        assert probe.calls.count("close executable") == 1
    assert probe.calls.count("close executable") == 5


def test_kv_that_moves_in_mid_answer_changes_nothing(tiny, probe):
    with LLM(tiny, device="probe", backend_options={"pool": "buffer"}) as moving, LLM(tiny, device="numpy") as staying:
        answers = [llm.generate(random_tokens(250), max_tokens=30, **GREEDY).token_ids for llm in (moving, staying)]
        assert moving.stats()["graph_cache"]["rebinds"] == 1
    assert answers[0] == answers[1]
    assert probe.pool.stats()["used_bytes"] == 0


def test_new_kv_is_zero_whatever_the_device_hands_out(tiny, probe):
    def dirty(nbytes, allocate=probe.pool.allocator.allocate):
        (pages := allocate(nbytes)).write(b"\xff" * nbytes)
        return pages

    probe.pool.allocator.allocate = dirty
    with LLM(tiny, device="probe", backend_options={"pool": "buffer"}) as llm:
        llm.generate(random_tokens(250), max_tokens=11, **GREEDY)
        state = llm._worker.post(lambda engine: engine.scheduler.runners[0].kv.state).result()
        assert len(state) == 2
        for buffer in state.values():
            slots = host_view(buffer).reshape(state.blocks * 16, -1)
            assert slots.any(axis=1).sum() == 260


def test_growth_and_a_new_context_rebind_and_never_compile(llm):
    weights = llm.stats()["pool"]["used_bytes"]
    first = llm.generate(random_tokens(250), max_tokens=30, **GREEDY).token_ids
    assert llm.stats()["kv"]["total_blocks"] * llm.stats()["kv"]["block_size"] == 512
    llm.reset(ctx_size=300)
    assert llm.stats()["pool"]["used_bytes"] == weights
    assert llm.generate(random_tokens(250), max_tokens=30, **GREEDY).token_ids == first
    counters = llm.stats()["graph_cache"]
    assert (counters["compiles"], counters["rebinds"]) == (1, 3)


@pytest.mark.parametrize(
    "change", [{"buffer_ids": (2,)}, {"blocks": 9}, {"window_blocks": 9}, {"context": 9}, {}], ids=str
)
def test_any_change_of_state_asks_for_a_rebind(change):
    state = State(buffers={}, buffer_ids=(1,), blocks=4, context=4)
    reuse = rebind_if_changed(type("Bound", (), {"state": state}), dataclasses.replace(state, **change))
    assert reuse.verdict is (Verdict.REBIND if change else Verdict.REUSE)


def test_an_unsupported_node_is_named(tiny, probe):
    probe.refuses = lambda node: isinstance(node, ops.RoPE)
    with pytest.raises(DeviceError, match=r"probe:CPU cannot run model.layers.0.self_attn.q_proj.rope \(RoPE\)"):
        LLM(tiny, device="probe")


@pytest.mark.parametrize("options", [{}, {"pool": "slab"}, {"turbo": 1}], ids=str)
def test_an_opened_device_is_closed_once_however_the_load_ends(options, tiny, probe):
    with pytest.raises(OptionError) if options else contextlib.nullcontext():
        LLM(tiny, device="probe", backend_options=options).close()
    assert probe.closes == 1


def test_an_unknown_backend_option_is_refused(tiny, backend):
    with pytest.raises(OptionError, match=rf"unknown {backend} option 'turbo'"):
        LLM(tiny, device=backend, backend_options={"turbo": 1})


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [5, VOCAB_SIZE]},
        {"tokens": [5, -1]},
        {"positions": [0]},
        {"positions": [0, 64]},
        {"starts": [0, 1]},
        {"past_lengths": [15]},
        {"past_lengths": [-1]},
        {"block_tables": [[4]]},
        {"block_tables": [[-1]]},
        {"block_tables": [1]},
        {"rows": [2]},
    ],
    ids=str,
)
def test_a_wrong_step_never_reaches_a_backend(change, tiny, probe):
    with LLM(tiny, device="probe") as llm:
        llm.logits([5, 6])
    bounds = {"vocab_size": VOCAB_SIZE, "context": 64, "blocks": {"full": 4}, "block_size": 16}
    step, limits = probe.steps[0], Limits(tokens=8, sequences=2)
    validate_step(step, limits, **bounds)
    with pytest.raises(ValueError, match="a step needs"):
        validate_step(dataclasses.replace(step, **{k: np.int32(v) for k, v in change.items()}), limits, **bounds)


@pytest.mark.parametrize(("level", "grows"), [(logging.DEBUG, False), (TRACE, True)])
def test_only_trace_logs_every_step(level, grows, llm, caplog):
    llm.generate([5], max_tokens=2, **GREEDY)
    with caplog.at_level(level, "runtime_core"):
        llm.generate([5], max_tokens=20, **GREEDY)
    assert len(caplog.records) == (20 if grows else 0)
