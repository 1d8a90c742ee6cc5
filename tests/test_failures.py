"""A failure stays with the request that caused it, and nobody waits for ever."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime_core import LLM, ClosedError, DeviceError, ModelError, OutOfMemory
from runtime_core.backend import MemoryPool
from runtime_core.engine.generation import Generation
from tests.support.memory import unreliable_host_memory
from tests.support.probe import Gate
from tests.support.tiny import random_tokens

POISON = 2
GREEDY = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def poisoned(tiny_copy):
    """A model in which one token's embedding is NaN."""
    tensors = load_file(tiny_copy / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = np.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    return tiny_copy


def test_non_finite_logits_fail_only_their_request(poisoned, exact):
    bad, good = [POISON, *random_tokens(60)], [5, 6, 7]
    with LLM(poisoned, **exact) as llm:
        alone = llm.generate(good, **GREEDY).token_ids
        for options in (GREEDY, {"temperature": 1}):
            failing, neighbour = llm.submit(bad, **options), llm.submit(good, **GREEDY)
            with pytest.raises(ModelError, match="NaN or infinite logits"):
                list(failing)
            assert neighbour.result().token_ids == alone
        with pytest.raises(ModelError, match="NaN or infinite logits"):
            llm.logits(bad)
        assert llm.generate(good, **GREEDY).token_ids == alone


def test_nan_left_by_a_cancelled_prompt_reaches_nobody(poisoned, backend):
    """It is cancelled before its logits could show the fault, so its blocks return with NaN in them."""
    prompts = [random_tokens(length, length) for length in (3, 40)]
    with LLM(poisoned, max_step_tokens=64, device=backend) as llm:
        alone = [result.token_ids for result in llm.generate_batch(prompts, **GREEDY)]
        bad = llm._prepare([POISON] * 200, GREEDY)
        llm._worker.post(lambda engine: (engine.add(bad), engine.step(), engine.step(), engine.cancel(bad))).result()
        assert [result.token_ids for result in llm.generate_batch(prompts, **GREEDY)] == alone


@pytest.mark.parametrize(
    ("raised", "error"), [(RuntimeError("driver\nfault"), DeviceError), (MemoryError(), OutOfMemory)]
)
def test_a_failed_step_harms_no_neighbour(raised, error, tiny, probe):
    def fail_on_poison(step):
        if POISON in step.tokens:
            raise raised

    with LLM(tiny, device="probe") as llm:
        alone = llm.generate([5], **GREEDY).token_ids
        probe.before_run = gate = Gate(step=3)
        neighbour = llm.submit([5], **GREEDY)
        assert gate.reached.wait(30)
        failing, probe.before_run = llm.submit([POISON], **GREEDY), fail_on_poison
        gate.open.set()
        with pytest.raises(error, match=r"^probe:CPU [^\n]*$"):
            failing.result()
        assert neighbour.result().token_ids == alone
        assert llm.stats()["kv"]["used_blocks"] == 0


def test_kv_that_cannot_grow_fails_only_the_request_that_needs_it(tiny, probe):
    probe.pool = MemoryPool(unreliable_host_memory(lambda nbytes: nbytes > 80_000), strategy="buffer")
    with LLM(tiny, device="probe") as llm:
        alone = llm.generate([5], **GREEDY).token_ids
        small, large = llm.submit([5], **GREEDY), llm.submit(random_tokens(600), **GREEDY)
        with pytest.raises(OutOfMemory, match="KV of 600 tokens"):
            large.result()
        assert small.result().token_ids == alone


def test_a_fault_in_the_engine_reaches_everyone_who_waits(tiny, monkeypatch):
    monkeypatch.setattr(Generation, "consume", lambda self, rows: 1 / 0)
    with LLM(tiny, device="numpy") as llm:
        for ask in (lambda: llm.generate([5]), llm.stats):
            with pytest.raises(ClosedError, match="the engine stopped after ZeroDivisionError"):
                ask()


def test_a_clean_prefix_of_a_failed_prompt_is_not_reused(poisoned, backend):
    """Within a step, a NaN can reach the KV of the tokens before it."""
    clean = random_tokens(70)
    with LLM(poisoned, device=backend) as llm:
        with pytest.raises(ModelError):
            llm.generate([*clean, POISON], **GREEDY)
        first = llm.generate(clean, **GREEDY)
        with pytest.raises(ModelError):  # this one shares blocks, which its failure must leave whole
            llm.generate([*clean, POISON], **GREEDY)
        second = llm.generate(clean, **GREEDY)
    assert (first.timings["cache_n"], second.timings["cache_n"], second.token_ids) == (0, 64, first.token_ids)
