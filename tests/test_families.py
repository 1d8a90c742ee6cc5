"""Each family gives transformers' logits, beyond its window and its original context."""

import json
import re
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from runtime_core import LLM, ModelError, OptionError, UnsupportedError, inspect
from tests.support.convert import quantised, write_gguf
from tests.support.families import FAMILIES, NEWER_FAMILIES, ONLY_IN_FOLDERS, ORIGINAL_CONTEXT
from tests.support.reference import load_reference, log_softmax, reference_logits
from tests.support.tiny import edit_json, random_tokens, save_tiny

TOKENS = random_tokens(150)
EVERY_KIND = FAMILIES | ONLY_IN_FOLDERS


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def make(name):
        folder = save_tiny(tmp_path_factory.mktemp("family"), **EVERY_KIND[name])
        return folder, reference_logits(load_reference(folder), TOKENS)

    return make


def assert_gives(expected, model, **options):
    with LLM(model, ctx_size=256, max_step_tokens=37, **{"device": "numpy"} | options) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), expected, atol=5e-4)


@pytest.mark.parametrize("name", EVERY_KIND)
def test_a_folder(name, case, exact):
    folder, expected = case(name)
    assert_gives(expected, folder, **exact)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gguf_file(name, case, tmp_path):
    folder, expected = case(name)
    assert_gives(expected, write_gguf(folder, tmp_path / "model.gguf"))


@pytest.mark.parametrize("name", NEWER_FAMILIES)
def test_a_quantised_gguf_file_on_every_backend(name, case, exact, tmp_path):
    """Against transformers on the same rounded weights, since reordered rows must also work in blocks."""
    folder, _ = case(name)
    reference = load_reference(folder)
    for weight in reference.parameters():
        if weight.ndim == 2:
            blocks, kind = quantised("Q8_0")(name, weight.detach().numpy())
            weight.data = torch.from_numpy(gguf.dequantize(blocks, kind))
    path = write_gguf(folder, tmp_path / "model.gguf", encode=quantised("Q8_0"))
    assert_gives(reference_logits(reference, TOKENS), path, **exact)


@pytest.mark.parametrize("name", ["Phi-4-mini", "Ministral 3"])
def test_decomposed_factors_follow_each_sequence_of_a_batch_across_a_split(name, case, exact):
    folder, _ = case(name)
    reference, prompts = load_reference(folder), [TOKENS[:125], TOKENS[3:70]]  # the first passes a multiple of 64
    with LLM(folder, ctx_size=256, **exact | {"device": f"{exact['device']},numpy"}) as llm:
        results = llm.generate_batch(prompts, max_tokens=6, ignore_eos=True, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        expected = log_softmax(reference_logits(reference, prompt + result.token_ids))[len(prompt) - 1 : -1]
        found = [entry.logprob for entry in result.logprobs]
        np.testing.assert_allclose(found, expected[range(6), result.token_ids], atol=5e-4)


@pytest.mark.parametrize("container", ["folder", "gguf"])
@pytest.mark.parametrize("name", ["Phi-3 with LongRoPE", "Phi-4-mini"])
def test_longrope_takes_its_short_table_unless_a_longer_context_is_asked_for(name, container, case, tmp_path):
    (folder, _), tokens = case(name), TOKENS[:ORIGINAL_CONTEXT]
    with LLM(folder if container == "folder" else write_gguf(folder, tmp_path / "m.gguf"), device="numpy") as llm:
        assert llm.ctx_size == ORIGINAL_CONTEXT
        np.testing.assert_allclose(llm.logits(tokens), reference_logits(load_reference(folder), tokens), atol=5e-4)
        with pytest.raises(OptionError, match="load it again"):
            llm.reset(ctx_size=ORIGINAL_CONTEXT + 1)


OLDER_CONFIGS = {
    "Llama with linear RoPE": {"rope_theta": 777, "rope_scaling": {"type": "linear", "factor": 2}},
    "Qwen2.5 with YaRN": {
        "rope_theta": 1e6,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    },
    "Qwen2 with a window": {"rope_theta": 1e6},
    "Qwen2": {"rope_theta": 1e6, "sliding_window": 8, "max_window_layers": 0},  # stated, and not in use
    "Gemma 3": {
        "rope_scaling": {"rope_type": "linear", "factor": 8},
        "rope_local_base_freq": 50,
        "sliding_window_pattern": 3,
    },
    "Phi-3 with LongRoPE": {
        "rope_scaling": {
            "type": "su",
            "short_factor": [1] * 8,
            "long_factor": [1, 2.5] * 4,
            "original_max_position_embeddings": 64,
        }
    },
    "Phi-4-mini": {
        "partial_rotary_factor": 0.75,
        "sliding_window": 2048,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 6, "long_factor": [1, 2.5] * 3},
    },
    "Ministral 3": {},
    "OLMo 2": {"rope_theta": 500_000},
    "SmolLM3 with YaRN": {},
}


@pytest.mark.parametrize("name", OLDER_CONFIGS)
def test_settings_as_transformers_4_wrote_them(name, tmp_path):
    path = save_tiny(tmp_path, **EVERY_KIND[name]) / "config.json"
    newer = ("rope_parameters", "layer_types", "no_rope_layers", "_sliding_window_pattern", "rms_norm_eps")
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in newer}
    path.write_text(json.dumps(kept | OLDER_CONFIGS[name]))
    assert_gives(reference_logits(load_reference(tmp_path), TOKENS), tmp_path)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
@pytest.mark.parametrize(
    ("wrapper", "name"),
    [("gemma3", "Gemma 3 with its own scale"), ("mistral3", "Mistral"), ("mistral3", "Ministral 3")],
)
def test_the_text_part_of_a_multimodal_model(wrapper, name, prefix, tmp_path):
    text = json.loads((save_tiny(tmp_path, **EVERY_KIND[name]) / "config.json").read_text())
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        wrapper, text_config=text, vision_config=vision | {"image_size": 224, "patch_size": 14}
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(load_reference(tmp_path).model.state_dict())
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert any("vision_tower" in key for key in tensors)
    renamed = {
        re.sub(r"^(language_model\.model|model\.language_model)\.", prefix, key): x for key, x in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    with torch.no_grad():
        assert_gives(model(torch.tensor([TOKENS])).logits[0].numpy(), tmp_path)


def test_gemma_as_ollama_converts_it(tmp_path):
    def edit(writer):
        keys = writer.kv_data[0]
        keys["gemma3.rope.global.freq_base"] = keys.pop("gemma3.rope.freq_base")
        keys["gemma3.rope.local.freq_base"] = keys.pop("gemma3.rope.freq_base_swa")
        for key in ("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"):
            del keys[f"gemma3.{key}"]
        writer.add_tensor("v.patch_embedding.weight", np.zeros((4, 8), np.float32))

    folder = save_tiny(tmp_path, **FAMILIES["Gemma 3"], max_position_embeddings=131_072)
    assert_gives(reference_logits(load_reference(folder), TOKENS), write_gguf(folder, tmp_path / "sha256-0", edit=edit))


def test_olmo_3_which_gguf_calls_olmo2_is_refused_by_name(case, tmp_path):
    path = write_gguf(case("OLMo 2")[0], tmp_path / "model.gguf", edit=lambda writer: writer.add_sliding_window(16))
    with pytest.raises(UnsupportedError, match="OLMo 3's sliding windows"):
        LLM(path)


@pytest.mark.parametrize("share", [0.01, 0.2, 1.5])
def test_a_rotated_share_must_make_whole_pairs_within_a_head(share, tmp_path):
    edit_json(save_tiny(tmp_path, model_type="phi3") / "config.json", rope_parameters={"partial_rotary_factor": share})
    with pytest.raises(ModelError, match=f"partial_rotary_factor is {share}"):
        LLM(tmp_path)


@pytest.mark.parametrize(("window", "ctx_size", "kept"), [(64, None, None), (63, None, 63), (64, 65, 64)])
def test_a_window_is_dropped_only_if_no_sequence_can_reach_it(window, ctx_size, kept, tmp_path):
    folder = save_tiny(tmp_path, **FAMILIES["Phi-4-mini"], sliding_window=window)
    assert inspect(folder, ctx_size=ctx_size)["window"] == kept


def test_inspect_counts_only_a_window_of_kv_for_windowed_layers(tmp_path):
    edit_json(save_tiny(tmp_path, **FAMILIES["Gemma 3"]) / "config.json", max_position_embeddings=100_000)
    report, token_bytes = inspect(tmp_path), 2 * 2 * 64
    assert (report["layers"], report["window"], report["windowed_layers"]) == (7, 24, 6)
    kv_bytes = report["full_context_bytes"] - report["weight_bytes"]
    assert kv_bytes == pytest.approx(token_bytes * (100_000 + 6 * (24 + 512)), rel=0.01)
