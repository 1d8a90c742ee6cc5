"""The ladder from the pool up to the engine, and a short soak with failures injected."""

import numpy as np
import pytest

from runtime_core import LLM, OutOfMemory
from runtime_core.backend import MemoryPool
from tests.support.memory import sometimes, unreliable_host_memory
from tests.support.reference import reference_logits
from tests.support.tiny import random_tokens
from tests.support.workload import Workload

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("raised", [MemoryError(), OutOfMemory("full")], ids=repr)
def test_a_step_runs_again_after_the_cache_is_cleared(raised, tiny, probe):
    def fail_once(step):
        if len(probe.steps) == 3:
            raise raised

    with LLM(tiny, device="probe") as llm:
        probe.before_run = fail_once
        interrupted = llm.generate([5], max_tokens=6, **GREEDY).token_ids
        assert interrupted == llm.generate([5], max_tokens=6, **GREEDY).token_ids
    assert probe.calls[9:14] == ["run", "close executable", "graph_key", "compile_graph", "run"]


def test_kv_grows_into_what_cached_executables_held(tiny, probe):
    probe.pool = MemoryPool(unreliable_host_memory(lambda _: probe.cache.stats()["entries"]))
    with LLM(tiny, device="probe") as llm:
        assert len(llm.generate(random_tokens(250), max_tokens=20, **GREEDY).token_ids) == 20
        assert llm.stats()["graph_cache"]["evictions"] == 1


def test_on_a_full_device_requests_take_turns_without_thrashing_the_cache(tiny, probe):
    probe.pool = MemoryPool(allocator := unreliable_host_memory(lambda _: False))
    prompts = [random_tokens(100, seed) for seed in range(3)]
    with LLM(tiny, device="probe") as llm:
        alone = [llm.generate(prompt, max_tokens=100, **GREEDY).token_ids for prompt in prompts[:1]]
        allocator.free_bytes = lambda: 0
        results = llm.generate_batch(prompts, max_tokens=100, **GREEDY)
        stats = llm.stats()
    assert [len(result.token_ids) for result in results] == [100] * 3
    assert results[0].token_ids == alone[0]
    assert (stats["kv"]["total_blocks"], stats["graph_cache"]["compiles"] < 20) == (16, True)


def test_a_full_device_gives_up_prefixes_and_not_its_executables(tiny, probe):
    with LLM(tiny, device="probe") as llm:
        llm.logits([5])
        probe.pool.allocator.free_bytes = lambda: 0
        for seed in range(12):
            llm.logits(random_tokens(100, seed), last=1)
        assert llm.stats()["graph_cache"]["compiles"] == 2


@pytest.mark.parametrize("pool", ["vmm", "priority", "buffer"])
def test_a_short_soak_with_failing_allocations(pool, tiny, tiny_reference, probe):
    def fail_now_and_then(step, fails=sometimes(0.1)):  # noqa: B008
        if fails():
            raise MemoryError

    probe.pool = MemoryPool(unreliable_host_memory(sometimes(0.7)), strategy=pool)
    probe.before_run, budget = fail_now_and_then, 600_000
    with LLM(tiny, device="probe", kv_cache_bytes=budget, ctx_size=300, max_step_tokens=64) as llm:
        workload = Workload(llm)
        compared = 0
        for wave in range(16):
            if wave % 4 == 3:  # so that KV has to grow again
                llm.reset()
            workload.wave()
            for prompt, tokens in filter(lambda pair: pair[1], workload.greedy):
                logits = reference_logits(tiny_reference, prompt + tokens)[len(prompt) - 1 : -1]
                np.testing.assert_allclose(logits[range(len(tokens)), tokens], logits.max(axis=1), atol=5e-4)
                compared += 1
            assert llm.stats()["kv"]["used_blocks"] == 0
        assert llm.stats()["pool"]["peak_bytes"] <= budget
    assert set(workload.outcomes) <= {"length", "cancelled", "failed", "OutOfMemory"}
    assert workload.outcomes["length"] > 90
    assert compared > 40
    assert probe.pool.stats()["reserved_bytes"] == 0
    assert probe.calls.count("compile_graph") == probe.calls.count("close executable") > 20


def test_a_short_soak_adds_no_compile_and_keeps_the_budget(tiny, backend):
    with LLM(tiny, device=backend, ctx_size=300, kv_cache_bytes=600_000) as llm:
        workload, weights = Workload(llm), llm.stats()["pool"]["reserved_bytes"]
        for _ in range(20):
            workload.wave()
        stats = llm.stats()
    assert set(workload.outcomes) == {"length", "cancelled"}
    assert (stats["graph_cache"]["compiles"], stats["kv"]["used_blocks"]) == (1, 0)
    assert stats["pool"]["peak_bytes"] - weights <= 600_000
