"""Each family gives transformers' logits, beyond its window and its original context."""

import json
import re
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from runtime_core import LLM, ModelError, OptionError, UnsupportedError, inspect
from runtime_core.graph import WEIGHT_TYPES, Converted, Weight
from tests.support.convert import quantised, write_gguf
from tests.support.convert_hybrids import join
from tests.support.families import (
    FAMILIES,
    HYBRIDS,
    LATEST_FAMILIES,
    MINOR_VARIANTS,
    NEWER_FAMILIES,
    ONLY_IN_FOLDERS,
    ORIGINAL_CONTEXT,
)
from tests.support.reference import load_reference, log_softmax, reference_logits
from tests.support.sweeps import sweep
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


@pytest.mark.parametrize("name", sweep(EVERY_KIND, usually=[name for name in EVERY_KIND if name not in MINOR_VARIANTS]))
def test_a_folder(name, case, exact):
    folder, expected = case(name)
    assert_gives(expected, folder, **exact)


@pytest.mark.parametrize(
    "name", sweep(MINOR_VARIANTS, usually=[name for name in MINOR_VARIANTS if name not in FAMILIES])
)
def test_a_folder_of_a_minor_variant(name, case):
    folder, expected = case(name)
    assert_gives(expected, folder)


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


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE"])
def test_the_text_part_of_a_qwen_that_sees(name, case, tmp_path):
    folder, expected = case(name)
    text = json.loads((folder / "config.json").read_text())
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(text["model_type"].removesuffix("_text"), text_config=text, vision_config=vision)
    model, reference = AutoModelForImageTextToText.from_config(config), load_reference(folder)
    model.model.language_model.load_state_dict(reference.model.state_dict())
    model.lm_head.load_state_dict(reference.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    shutil.copy(folder / "tokenizer.json", tmp_path)
    assert any("visual" in key for key in load_file(tmp_path / "model.safetensors"))
    assert_gives(expected, tmp_path)


def test_qwen35_with_joined_projections_and_no_list_of_layers(case, tmp_path):
    def edit(writer):
        join(writer, "attn_qkv", "attn_gate", "attn_qkv_gate")
        join(writer, "ssm_beta", "ssm_alpha", "ssm_beta_alpha")
        join(writer, "attn_q", "attn_k", "attn_qk")
        join(writer, "attn_qk", "attn_v", "attn_qkv")
        del writer.kv_data[0]["qwen35.attention.recurrent_layers"]
        assert sum("attn_qkv" in name or "beta_alpha" in name for name in writer.tensors[0]) == 7

    folder, expected = case("Qwen3.5")
    assert_gives(expected, write_gguf(folder, tmp_path / "model.gguf", edit=edit))


def test_qwen3_next_as_its_first_gguf_files_have_it(case, tmp_path):
    def edit(writer):
        for layer in range(3):
            for part in ("attn_qkv", "attn_gate"):
                del writer.tensors[0][f"blk.{layer}.{part}.weight"]
            fused = tensors[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
            writer.add_tensor(f"blk.{layer}.ssm_in.weight", fused.numpy())

    folder, expected = case("Qwen3-Next")
    tensors = load_file(folder / "model.safetensors")
    assert_gives(expected, write_gguf(folder, tmp_path / "model.gguf", edit=edit))


def _rounded(name, weight, transposed=False):
    """Our own rounding to Q8_0, since `gguf` settles a few near ties differently."""
    if transposed:
        return _rounded(name, weight.mT).mT
    if "kv_b_proj" in name:  # each head's 32 rows of keys are rounded after they are transposed
        keys, values = weight.view(4, -1, weight.shape[1]).tensor_split([32], dim=1)
        return torch.cat([_rounded("keys", keys, transposed=True), _rounded("values", values)], dim=1).flatten(0, 1)
    stored = Weight(name=name, type=WEIGHT_TYPES["F32"], shape=weight.shape, storage=weight.numpy().tobytes())
    return torch.from_numpy(Converted.of(stored, WEIGHT_TYPES["Q8_0"]).to_float()).view(weight.shape)


@pytest.mark.parametrize("name", sweep([*HYBRIDS, *LATEST_FAMILIES], usually=[*HYBRIDS, "gpt-oss"]))
def test_a_model_that_is_quantised_as_it_loads(name, case, exact, caplog):
    """Against transformers on the same rounded weights, since some of a matrix's rows must be picked out of blocks."""
    folder, _ = case(name)
    reference = load_reference(folder)
    for part, weight in reference.named_parameters():
        if weight.ndim > 1 and not re.search(r"[._]gate\.weight|router|conv1d|conv\.conv|bias|s_per_layer", part):
            weight.data = _rounded(part, weight.detach(), transposed=name == "gpt-oss" and weight.ndim == 3)
        elif part.endswith("input_gate.weight"):
            weight.data = _rounded(part, weight.detach())
    assert_gives(reference_logits(reference, TOKENS), folder, quantize="q8_0", **exact)
    assert "matrices stay in" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"linear_num_key_heads": 4}, "linear_num_key_heads is 4, and should be a divisor of the 6 value heads"),
        ({"linear_conv_kernel_dim": 3}, r"conv1d\.weight has the shape \[160, 1, 4\]"),
        ({"linear_key_head_dim": 32}, r"in_proj_qkv\.weight has the shape"),
        ({"layer_types": ["mamba"] * 4}, "layers of the type 'mamba'"),
        ({"layer_types": ["full_attention"]}, "should be a list of 4"),
        ({"output_gate_type": "sigmoid"}, "the output gate 'sigmoid'"),
    ],
)
def test_a_hybrid_whose_settings_disagree_is_refused(changes, complaint, case, tmp_path):
    edit_json(shutil.copytree(case("Qwen3.5")[0], tmp_path / "model") / "config.json", **changes)
    with pytest.raises(ModelError, match=complaint):
        LLM(tmp_path / "model")


def test_rotated_weights_are_refused(case, tmp_path):
    path = write_gguf(case("Qwen3.5")[0], tmp_path / "m.gguf", edit=lambda file: file.add_uint32("prism.hadamard.n", 8))
    with pytest.raises(UnsupportedError, match="weights in a rotated basis"):
        LLM(path)


@pytest.mark.parametrize("name", ["Qwen3.5 MoE", "Qwen3-Next"])
def test_a_hybrid_qwen_as_ollama_converts_it(name, case, tmp_path):
    def edit(writer):
        keys, tensors = writer.kv_data[0], writer.tensors[0]
        for key in list(keys):
            keys[key.replace("qwen3next", "qwen35moe")] = keys.pop(key)
        keys["general.architecture"].value = "qwen35moe"
        for key in ("attention.recurrent_layers", "full_attention_interval", "attention.head_count_kv"):
            del keys[f"qwen35moe.{key}"]
        writer.add_array("qwen35moe.attention.head_count_kv", [0, 0, 0, 2])
        for stored in list(tensors):
            tensors[stored.replace("ssm_dt.bias", "ssm_dt")] = tensors.pop(stored)
        for extra in ("v.patch_embed.weight", "mtp.fc.weight"):
            writer.add_tensor(extra, np.zeros((4, 8), np.float32))

    folder, expected = case(name)
    assert_gives(expected, write_gguf(folder, tmp_path / "sha256-0", edit=edit))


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
