"""Layers with a sliding window give their old blocks back, and lose neither accuracy nor the prefix cache by it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_core import LLM, OptionError, OutOfMemory
from runtime_core.scheduler import Scheduler
from tests.support.families import GEMMA
from tests.support.reference import load_reference, log_softmax, reference_logits
from tests.support.tiny import random_tokens, save_tiny

WINDOW = 100
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    changes = {"num_hidden_layers": 3, "sliding_window_pattern": 3, "sliding_window": WINDOW}
    return save_tiny(tmp_path_factory.mktemp("windowed"), **GEMMA | changes)


@pytest.fixture(scope="module")
def assert_right(model):
    reference = load_reference(model)

    def check(prompt, result):
        expected = log_softmax(reference_logits(reference, prompt + result.token_ids))[len(prompt) - 1 : -1]
        chosen = expected[range(len(expected)), result.token_ids]
        np.testing.assert_allclose([entry.logprob for entry in result.logprobs], chosen, atol=5e-4)

    return check


def test_a_long_answer_holds_one_window_of_blocks(model, assert_right, exact):
    prompt = random_tokens(500)
    with LLM(model, max_step_tokens=64, prefix_cache_tokens=0, **exact) as llm:
        assert_right(prompt, llm.generate(prompt, max_tokens=400, **GREEDY))
        kv = llm.stats()["kv"]
    assert kv["window_total_blocks"] * kv["block_size"] == 256
    assert kv["total_blocks"] * kv["block_size"] >= 900
    assert kv["used_blocks"] == kv["window_used_blocks"] == 0


def test_a_context_fits_in_less_memory_than_whole_caches_take(model, assert_right):
    whole, prompt = 1024 * 3 * 2 * 64 * 4, random_tokens(1000)
    options = {"device": "numpy", "ctx_size": 1024, "max_step_tokens": 32}
    with LLM(model, kv_cache_bytes=whole // 2, **options) as llm:
        for result in llm.generate_batch([prompt, prompt], max_tokens=24, **GREEDY):
            assert_right(prompt, result)
        assert llm.stats()["pool"]["peak_bytes"] <= whole // 2
    with pytest.raises(OptionError, match="can hold"):
        LLM(model, kv_cache_bytes=whole // 3, **options)


def test_a_prefix_is_reused_wherever_its_last_window_is_still_cached(model, assert_right, exact):
    first = random_tokens(900)
    with LLM(model, max_step_tokens=64, **exact) as llm:
        llm.generate(first, max_tokens=1)
        size = llm.stats()["kv"]["block_size"]
        for shared, reused in ((900, 900), (700, 700), (200, 0), (190, 190)):
            prompt = first[:shared] + random_tokens(9, seed=shared)
            assert_right(prompt, result := llm.generate(prompt, max_tokens=3, **GREEDY))
            assert result.timings["cache_n"] == reused // size * size


def test_a_prompt_whose_windows_cannot_be_had_fails_at_once(model, probe, monkeypatch):
    with LLM(model, device="probe", max_step_tokens=256) as llm:
        grow = Scheduler.grow

        def refuse(scheduler, blocks):
            if blocks.get("windowed", 0) > 17:  # a first step's, but not a step's and the window's before it
                raise OutOfMemory("no more")
            grow(scheduler, blocks)

        monkeypatch.setattr(Scheduler, "grow", refuse)
        with pytest.raises(OutOfMemory):
            llm.submit(random_tokens(900)).result(timeout=30)
    assert probe.steps == []


def test_a_split_whose_parts_differ_in_their_windows_and_blocks(model, assert_right, probe):
    probe.block_size, prompt = 24, random_tokens(400)
    with LLM(model, device="numpy=1,probe=1,numpy=1", max_step_tokens=50) as llm:
        assert_right(prompt, llm.generate(prompt, max_tokens=60, **GREEDY))
    assert not probe.steps[-1].window_tables[0, :10].any()


@settings(max_examples=10)
@given(
    requests=st.lists(st.tuples(st.integers(0, 300), st.integers(1, 60), st.integers(1, 40)), min_size=2, max_size=6),
    step_tokens=st.sampled_from([16, 50, 512]),
    kilobytes=st.sampled_from([720, 9000]),
    cached=st.sampled_from([0, 48, None]),
)
def test_any_mix_of_requests_is_right_and_frees_everything(
    model, assert_right, requests, step_tokens, kilobytes, cached
):
    options = {"max_step_tokens": step_tokens, "kv_cache_bytes": 1024 * kilobytes, "prefix_cache_tokens": cached}
    prompts = [random_tokens(300)[:shared] + random_tokens(own, seed=own) for shared, own, _ in requests]
    with LLM(model, device="numpy", ctx_size=400, **options) as llm:
        for _ in range(2):
            running = [
                llm.submit(prompt, max_tokens=n, **GREEDY) for prompt, (*_, n) in zip(prompts, requests, strict=True)
            ]
            for prompt, request in zip(prompts, running, strict=True):
                assert_right(prompt, request.result())
        kv = llm.stats()["kv"]
    assert kv["used_blocks"] == kv["window_used_blocks"] == 0
