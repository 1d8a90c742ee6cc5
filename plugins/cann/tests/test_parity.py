"""Tiny random models give transformers' logits, to the rounding of 16 bits."""

import numpy as np
import pytest

from runtime_core import LLM, ModelError
from runtime_core.testing.subject import expect_close
from tests.support.families import FAMILIES, HYBRIDS, LATEST_FAMILIES, NEWER_FAMILIES, ONLY_IN_FOLDERS
from tests.support.sweeps import sweep

TOKENS = np.random.default_rng(0).integers(3, 384, 140).tolist()
TOLERANCES = {"f16": 0.01, "bf16": 0.08}  # of a row's size
LATEST = sweep(list(LATEST_FAMILIES), usually=["gpt-oss", "Gemma 4 E2B", "DeepSeek-V3", "Nemotron 3 Nano"])


@pytest.mark.parametrize("graphs", ["on", "off"])
@pytest.mark.parametrize(("source", "precision"), [("tiny", "f16"), ("tiny_gguf", "f16"), ("tiny", "bf16")])
def test_logits(npu, request, tiny_reference, source, graphs, precision):
    from tests.support.reference import reference_logits

    wanted, options = reference_logits(tiny_reference, TOKENS), {"graphs": graphs, "precision": precision}
    for step_tokens in (1, 8, 140):
        model = request.getfixturevalue(source)
        with LLM(model, device="cann", max_step_tokens=step_tokens, backend_options=options) as llm:
            errors = np.linalg.norm(llm.logits(TOKENS) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
            replays = llm.stats()["graph_cache"]["hits"]
        assert errors.max() < TOLERANCES[precision]
        assert bool(replays) == (graphs == "on" and step_tokens < 140)


@pytest.mark.parametrize("name", ["Qwen2.5 with YaRN", "Qwen3", "Gemma 3", "Phi-3 with a window", *NEWER_FAMILIES])
def test_other_families(npu, name, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.convert import write_gguf
    from tests.support.reference import load_reference, reference_logits
    from tests.support.tiny import save_tiny

    model, tokens = save_tiny(tmp_path, **(FAMILIES | ONLY_IN_FOLDERS)[name]), 3 * TOKENS
    wanted = reference_logits(load_reference(model), tokens)
    options = {"precision": "f16"}  # which is finer than the BF16 that Gemma 3 would take
    for source in (model, write_gguf(model, tmp_path / "model.gguf")) if name in NEWER_FAMILIES else (model,):
        with LLM(source, device="cann", ctx_size=512, max_step_tokens=16, backend_options=options) as llm:
            errors = np.linalg.norm(llm.logits(tokens) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        assert errors.max() < 0.02  # as in the conformance suite; YaRN sharpens attention, and with it the rounding


@pytest.mark.parametrize("name", ["Mixtral", "GLM-4.5 with groups", *HYBRIDS, *LATEST])
def test_experts_and_recurrent_layers_replay(npu, name, tmp_path):
    """Rounding to 16 bits may change a token's experts, so a few rows may differ."""
    pytest.importorskip("transformers")
    from tests.support.reference import load_reference, reference_logits
    from tests.support.tiny import save_tiny

    model = save_tiny(tmp_path, **FAMILIES[name])
    options = {"precision": "f16"}
    wanted = reference_logits(load_reference(model), TOKENS[:80])
    for step_tokens in (1, 80):
        with LLM(model, device="cann", ctx_size=256, max_step_tokens=step_tokens, backend_options=options) as llm:
            errors = np.linalg.norm(llm.logits(TOKENS[:80]) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
            assert bool(llm.stats()["graph_cache"]["hits"]) == (step_tokens == 1)
        assert np.quantile(errors, 0.9) < 0.02


def test_a_hybrid_takes_back_guesses_and_goes_on_from_a_saved_state(npu, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.reference import load_reference, reference_logits
    from tests.support.tiny import save_tiny

    model, draft = (save_tiny(tmp_path / name, **HYBRIDS[name]) for name in ("Qwen3.5", "LFM2"))
    reference, prompts = load_reference(model), [TOKENS + TOKENS[:20], TOKENS[:5], TOKENS]
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "num_assistant_tokens": 3}
    with LLM(model, draft=draft, device="cann", ctx_size=256) as llm:
        results = [*llm.generate_batch(prompts[:2], **options), llm.generate(prompts[2], **options)]
    for prompt, result in zip(prompts, results, strict=True):
        logits = reference_logits(reference, prompt + result.token_ids)[len(prompt) - 1 : -1]
        assert (logits.max(axis=1) - logits[range(12), result.token_ids]).max() < 0.02
        assert result.timings["draft_n"] > result.timings["draft_n_accepted"]
    assert results[2].timings["cache_n"] == 128


def test_gemma_3_takes_bf16_by_itself(npu, tmp_path):
    """As in the real model, the gains of its output norms take activations beyond float16."""
    pytest.importorskip("transformers")
    from tests.support.reference import load_reference, reference_logits
    from tests.support.tiny import save_tiny

    reference = load_reference(save_tiny(tmp_path, **FAMILIES["Gemma 3"]))
    reference.model.layers[0].post_feedforward_layernorm.weight.data[:] = 40_000
    reference.save_pretrained(tmp_path)
    with LLM(tmp_path, device="cann", ctx_size=256) as llm:
        expect_close(llm.logits(TOKENS), reference_logits(reference, TOKENS), TOLERANCES["bf16"], "logits")
    narrow = LLM(tmp_path, device="cann", ctx_size=256, backend_options={"precision": "f16"})
    with narrow, pytest.raises(ModelError, match="NaN or infinite logits"):
        narrow.logits(TOKENS)


def test_experts_may_be_left_to_the_cpu(npu, tmp_path):
    """Every expert is active, so that rounding to 16 bits cannot change the choice."""
    pytest.importorskip("transformers")
    from tests.support.reference import load_reference, reference_logits
    from tests.support.tiny import random_tokens, save_tiny

    model, tokens = save_tiny(tmp_path, model_type="mixtral", num_local_experts=2), random_tokens(30)
    with LLM(model, device="cann", cpu_moe=True, ctx_size=256, max_step_tokens=4) as llm:
        expect_close(llm.logits(tokens), reference_logits(load_reference(model), tokens), 0.02, "logits")
        assert llm.stats()["devices"]["cann:0"]["graph_cache"]["hits"] > 0


@pytest.mark.parametrize("name", ["Gemma 3", "Qwen3.5"])
def test_a_chat_with_pictures(npu, name, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.vision import Reference, save_seeing
    from tests.test_towers import assert_answers_as

    model = save_seeing(tmp_path, name)
    with LLM(model, device="cann", ctx_size=1024, backend_options={"precision": "f16"}) as llm:
        assert_answers_as(Reference(model, name), llm, atol=0.05)
        assert list(llm.stats()["images"]["devices"]) == ["cann:0"]


def test_adapters_share_a_step(npu, tiny, tmp_path):
    from tests.support.adapters import assert_adapters_share_a_step

    assert_adapters_share_a_step("cann", tiny, tmp_path)
