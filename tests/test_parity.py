"""Tiny random models give transformers' logits on every backend."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import cycle

import numpy as np
import pytest
import torch

from runtime_core import LLM, OptionError
from runtime_core.graph import WEIGHT_TYPES
from runtime_core.graph.quants.codebooks import CODEBOOK_TYPES
from tests.support.convert import quantised, write_gguf
from tests.support.reference import load_reference, log_softmax, mean_kl, reference_logits
from tests.support.sweeps import sweep
from tests.support.tiny import encode_any, random_tokens, save_tiny

TOKENS = random_tokens(150)
# On the same files llama.cpp's 8-bit activations diverge by 0.0014 to 0.0016, and by 0.0038 in the last two.
# AVX2 rounds Q8_0's input more coarsely, which shows on random weights; test_real_model.py has real ones.
MOST_KL = {"Q8_0": 0.0024, "Q4_0": 0.0018, "Q5_0": 0.0018, "Q5_1": 0.0018, "Q6_K": 0.0024, "codebooks": 0.0024}
PLAIN_TYPES = [name for name, kind in WEIGHT_TYPES.items() if not kind.is_codebook]
VARIANTS = {
    "grouped heads": {},
    "one KV head": {"num_key_value_heads": 1},
    "a KV head for each": {"num_key_value_heads": 4},
    "tied embeddings": {"tie_word_embeddings": True},
    "a declared head size": {"head_dim": 40},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "a large epsilon": {"rms_norm_eps": 0.01},
    "another RoPE base": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
}
FOLDER_VARIANTS = VARIANTS | {
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "shards": {"save_options": {"max_shard_size": "100KB"}},
}


def assert_matches(model, reference, **options):
    with LLM(model, **options) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), reference_logits(reference, TOKENS), atol=5e-4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function that gives a variant's folder and transformers' model. Each is made once, for all backends."""

    @cache
    def save(variant):
        folder = save_tiny(tmp_path_factory.mktemp("variant"), **FOLDER_VARIANTS[variant])
        return folder, load_reference(folder)

    return save


@pytest.mark.parametrize("variant", FOLDER_VARIANTS)
def test_a_folder(variant, saved, exact):
    assert_matches(*saved(variant), **exact)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gguf_file(variant, saved, exact, tmp_path):
    folder, reference = saved(variant)
    assert_matches(write_gguf(folder, tmp_path / "model.gguf"), reference, **exact)


@pytest.fixture(scope="module", params=sweep([*PLAIN_TYPES, "mixed"], usually=["Q8_0", "Q4_0", "mixed"]))
def quantised_file(request, tmp_path_factory):
    """A file of one type, or with another type for each matrix; and transformers' own reading of it."""
    folder = save_tiny(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512)
    types = cycle(list(WEIGHT_TYPES)[:15] if request.param == "mixed" else [request.param])
    path = tmp_path_factory.mktemp("quantised") / f"{request.param}.gguf"
    write_gguf(folder, path, encode=lambda name, values: encode_any(values, next(types)))
    return path, load_reference(path)


def test_each_weight_type(quantised_file, exact):
    assert_matches(*quantised_file, **exact)


def test_the_codebook_types_and_what_they_cost(backend, tmp_path, caplog):
    folder, types = (
        save_tiny(tmp_path, hidden_size=256, intermediate_size=512),
        cycle(kind.name for kind in CODEBOOK_TYPES),
    )
    path = write_gguf(folder, tmp_path / "model.gguf", encode=lambda name, values: encode_any(values, next(types)))
    with LLM(path, device=backend) as llm:
        assert mean_kl(reference_logits(load_reference(path), TOKENS), llm.logits(TOKENS)) < MOST_KL["codebooks"]
    told = re.findall(r"no kernel for .*IQ2_XXS.* take up to [\d.]+ .iB in place of [\d.]+ KiB", caplog.text)
    assert len(told) == (backend not in ("numpy:CPU", "cpu:CPU"))  # one holds every type as float32, the other as it is


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_quantising_at_load_is_as_if_the_file_were_quantised(kind, exact, tmp_path):
    def encode(name, values):
        return quantised(kind.upper() if name.startswith("blk") else "Q8_0")(name, values)

    folder = save_tiny(tmp_path, model_type="phi3")
    expected = LLM(write_gguf(folder, tmp_path / "model.gguf", encode=encode), device="numpy").logits(TOKENS)
    with LLM(folder, quantize=kind, **exact) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=5e-3)
    assert np.abs(reference_logits(load_reference(folder), TOKENS) - expected).max() > 0.03


def test_what_quantize_cannot_take_is_said(tiny, tmp_path, caplog):
    LLM(write_gguf(tiny, tmp_path / "model.gguf", encode=quantised("Q4_1")), quantize="q8_0", device="numpy").close()
    assert "15 matrices stay in Q4_1" in caplog.text
    with pytest.raises(OptionError, match="choose from: q8_0, q4_0"):
        LLM(tiny, quantize="q5_k")


@pytest.fixture(scope="module", params=["Q4_0", "Q4_K", "Q2_K"])
def wide_file(request, tmp_path_factory):
    """Backends cut wide matrices up, and 17 blocks of 256 columns make unequal parts."""
    folder = tmp_path_factory.mktemp("wide")
    save_tiny(folder, hidden_size=256, intermediate_size=17 * 256, num_hidden_layers=1)
    path = write_gguf(folder, folder / "model.gguf", encode=lambda name, values: encode_any(values, request.param))
    return path, load_reference(path)


def test_wide_matrices(wide_file, exact):
    assert_matches(*wide_file, **exact)


def test_each_weight_type_with_the_default_rounding(quantised_file, backend):
    path, reference = quantised_file
    expected = reference_logits(reference, TOKENS)
    for step_tokens in (512, 1):  # vendors use other kernels for a single row
        with LLM(path, device=backend, max_step_tokens=step_tokens) as llm:
            assert mean_kl(expected, llm.logits(TOKENS)) < MOST_KL.get(path.stem, 0.0015)


@pytest.mark.parametrize("step_tokens", [1, 7, 32, 33])
def test_a_prompt_in_chunks(step_tokens, tiny, tiny_reference, exact):
    assert_matches(tiny, tiny_reference, max_step_tokens=step_tokens, **exact)


def test_only_the_last_rows(llm, tiny_reference):
    np.testing.assert_allclose(llm.logits(TOKENS, last=3), reference_logits(tiny_reference, TOKENS)[-3:], atol=5e-4)


@pytest.mark.parametrize("limits", [{}, {"max_step_tokens": 24}, {"max_sequences": 2}], ids=str)
def test_a_batch_of_unequal_prompts(limits, tiny, tiny_reference, exact):
    prompts = [random_tokens(length, seed=length) for length in (1, 31, 32, 33, 5, 200)]
    with LLM(tiny, **exact, **limits) as llm:
        results = llm.generate_batch(prompts, max_tokens=40, temperature=0, ignore_eos=True, logprobs=0)
        assert llm.stats()["steps"]["count"] < 40 * len(prompts) * 0.6
    for prompt, result in zip(prompts, results, strict=True):
        expected = log_softmax(reference_logits(tiny_reference, prompt + result.token_ids))[len(prompt) - 1 : -1]
        chosen = expected[range(40), result.token_ids]
        np.testing.assert_allclose([entry.logprob for entry in result.logprobs], chosen, atol=5e-4)
        np.testing.assert_allclose(chosen, expected.max(axis=1), atol=5e-4)  # the best token, or a near tie


def test_greedy_text_is_transformers(llm, tiny_reference):
    prompt = random_tokens(20)
    expected = tiny_reference.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0, 20:].tolist()
    assert llm.generate(prompt, max_tokens=30, temperature=0).token_ids == expected


def test_models_that_look_alike_run_side_by_side(tiny, exact, tmp_path):
    other_weights = save_tiny(tmp_path / "weights", seed=1)
    other_rope = save_tiny(tmp_path / "rope", **VARIANTS["another RoPE base"])
    folders = [tiny, other_weights, other_rope]
    references = [load_reference(folder) for folder in folders]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda folder, reference: assert_matches(folder, reference, **exact), folders, references))
