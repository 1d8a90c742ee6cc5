"""Against transformers, which knows nothing of our graph."""

import numpy as np
import pytest

from plugins.cuda.tests.standin.machine import Card
from runtime_core import LLM
from runtime_core.testing.subject import expect_close

pytest.importorskip("transformers")
from tests.support.adapters import assert_adapters_share_a_step
from tests.support.convert import quantised, write_gguf
from tests.support.families import FAMILIES, HYBRIDS, LATEST_FAMILIES, MIXTURES, NEWER_FAMILIES, ONLY_IN_FOLDERS
from tests.support.reference import load_reference, log_softmax, reference_logits
from tests.support.sweeps import sweep
from tests.support.tiny import random_tokens, save_tiny

TOKENS = random_tokens(135)
ONE_OF_EACH = ["gpt-oss", "Gemma 4 E2B", "GLM-4.7-Flash", "Nemotron 3 Nano"]


@pytest.mark.parametrize("stored", ["folder", "Q4_0"])
def test_logits_through_cublas_and_through_replayed_graphs(stored, machine, tmp_path):
    model = save_tiny(tmp_path, head_dim=40, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    if stored != "folder":
        model = write_gguf(save_tiny(tmp_path), tmp_path / "model.gguf", encode=quantised(stored))
    expected = reference_logits(load_reference(model), TOKENS)
    for tokens in (256, 32, 4):
        with LLM(model, device="cuda", max_step_tokens=tokens) as llm:
            assert llm.logits(TOKENS) == pytest.approx(expected, abs=0.03)
    assert machine.calls["gemmEx"] == (15 if stored == "folder" else 0)
    assert machine.calls["graphLaunch"] == 3 + 33


@pytest.mark.parametrize(
    "name", ["Qwen2.5 with YaRN", "Qwen3", "Gemma 3 with its own scale", "Phi-3 with a window", *NEWER_FAMILIES]
)
def test_other_families(name, machine, tmp_path):
    model, tokens = save_tiny(tmp_path, **(FAMILIES | ONLY_IN_FOLDERS)[name]), random_tokens(120)
    expected = reference_logits(load_reference(model), tokens)
    gguf_file = write_gguf(model, tmp_path / "model.gguf") if name in FAMILIES else model
    for source, step_tokens in ((model, 48), (gguf_file, 8)):
        with LLM(source, device="cuda", ctx_size=256, max_step_tokens=step_tokens) as llm:
            expect_close(llm.logits(tokens), expected, 0.02, "logits")


@pytest.mark.parametrize("cpu_moe", [False, True])
def test_experts_replay_on_the_gpu_or_beside_it(cpu_moe, machine, tmp_path):
    """Every expert is active, so that rounding to 16 bits cannot change the choice."""
    model, tokens = save_tiny(tmp_path, model_type="mixtral", num_local_experts=2), random_tokens(30)
    with LLM(model, device="cuda", cpu_moe=cpu_moe, ctx_size=256, max_step_tokens=4) as llm:
        expect_close(llm.logits(tokens), reference_logits(load_reference(model), tokens), 0.02, "logits")
        assert llm.stats()["devices"]["cuda:0"]["graph_cache"]["hits"] > 0
    assert bool(machine.kernels["mix_experts"]) != cpu_moe


@pytest.mark.parametrize("name", [*MIXTURES, *HYBRIDS, *sweep(LATEST_FAMILIES, usually=ONE_OF_EACH)])
def test_mixtures_hybrids_and_the_latest_families(name, machine, tmp_path):
    """Rounding may change a choice of experts that is a near tie, so a few rows may differ."""
    model, tokens = save_tiny(tmp_path, **FAMILIES[name]), random_tokens(40)
    expected = reference_logits(load_reference(model), tokens)
    with LLM(model, device="cuda", ctx_size=64, max_step_tokens=18) as llm:
        errors = np.linalg.norm(llm.logits(tokens) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.quantile(errors, 0.9) < 0.02
    assert machine.calls["graphLaunch"]


def test_shared_kv_crosses_from_one_gpu_to_the_next(machine, tmp_path):
    machine.cards.append(Card())
    model, tokens = save_tiny(tmp_path, **FAMILIES["Gemma 4 E2B"]), random_tokens(30)
    with LLM(model, device="cuda:0=4,cuda:1=2", ctx_size=64, max_step_tokens=12) as llm:
        expect_close(llm.logits(tokens), reference_logits(load_reference(model), tokens), 0.02, "logits")


def test_a_hybrid_verifies_drafts_in_a_graph(machine, tmp_path):
    model, prompt = save_tiny(tmp_path, **HYBRIDS["Qwen3.5"]), random_tokens(9) * 2
    with LLM(model, device="cuda", draft=model, draft_device="numpy", ctx_size=64) as llm:
        result = llm.generate(prompt, max_tokens=16, ignore_eos=True, num_assistant_tokens=3, logprobs=0)
    expected = log_softmax(reference_logits(load_reference(model), prompt + result.token_ids))[len(prompt) - 1 : -1]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected.max(axis=1), abs=0.05)
    assert machine.calls["graphLaunch"]
    assert result.timings["draft_n_accepted"] > 6


@pytest.mark.parametrize(("name", "kernels"), [("Qwen3", 6), ("Gemma 3 with its own scale", 8)])
def test_the_kernels_in_a_layer(name, kernels, machine, tmp_path):
    launches = []
    for layers in (2, 3):
        settings = (FAMILIES | ONLY_IN_FOLDERS)[name] | {"num_hidden_layers": layers, "layer_types": None}
        with LLM(save_tiny(tmp_path / str(layers), **settings), device="cuda", ctx_size=64) as llm:
            machine.kernels.clear()
            llm.logits([5])
            launches.append(machine.kernels.total())
    assert launches[1] - launches[0] == kernels


def test_adapters_share_a_step(machine, tiny, tmp_path):
    assert_adapters_share_a_step("cuda", tiny, tmp_path)
