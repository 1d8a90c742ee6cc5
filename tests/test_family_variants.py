"""gpt-oss, Gemma 4, latent attention and Mamba-2: their other layouts, their splits, and what is refused."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime_core import LLM, ModelError, UnsupportedError, inspect
from runtime_core.formats import open_checkpoint
from runtime_core.graph import Weight, ops
from runtime_core.models import Model
from tests.support.convert import quantised, write_gguf
from tests.support.families import FAMILIES, LATEST_FAMILIES, ONLY_IN_FOLDERS
from tests.support.mxfp4 import round_to_mxfp4
from tests.support.processes import python
from tests.support.reference import load_reference, log_softmax, reference_logits
from tests.support.sweeps import sweep
from tests.support.tiny import edit_json, random_tokens, save_tiny
from tests.test_hub import downloads, hub  # noqa: F401

TOKENS = random_tokens(80)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def make(name):
        folder = save_tiny(tmp_path_factory.mktemp("variant"), **(FAMILIES | ONLY_IN_FOLDERS)[name])
        return folder, load_reference(folder)

    return make


@pytest.fixture
def case(saved, tmp_path):
    """Gives a family's folder, which the test may edit, and its model in transformers."""
    return lambda name: (shutil.copytree(saved(name)[0], tmp_path / "model"), saved(name)[1])


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("mxfp4"), **FAMILIES["gpt-oss"])
    return folder, round_to_mxfp4(folder)


def assert_gives(reference, model, **options):
    with LLM(model, max_step_tokens=37, **{"device": "numpy"} | options) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), reference_logits(reference, TOKENS), atol=5e-4)


def graph_of(model):
    checkpoint = open_checkpoint(model)
    return Model(checkpoint).graph(checkpoint)


def edit_tensors(folder, changes):
    """A change to None removes the tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "model.safetensors")


def restate(folder, *, without, **changes):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in without} | changes))


def test_mxfp4_safetensors(mxfp4, exact):
    folder, reference = mxfp4
    assert_gives(reference, folder, **exact)


def test_mxfp4_stays_at_four_bits_and_is_counted_so(mxfp4):
    folder, reference = mxfp4
    report, expert = inspect(folder), 3 * 64 * 96
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert report["parameters"] == sum(weight.numel() for weight in reference.parameters())
    assert (report["weight_bytes"], report["tensor_types"]["MXFP4"]) == (stored, 4)
    assert report["active_weight_bytes"] == stored - 2 * (6 - 3) * expert * 17 // 32
    assert graph_of(folder).nbytes == stored


@pytest.mark.parametrize("name", sweep(["MXFP4", *LATEST_FAMILIES], usually=["MXFP4"]))
def test_a_hub_id_is_inspected_from_its_headers(name, saved, mxfp4, hub):  # noqa: F811
    hub.folder = (mxfp4 if name == "MXFP4" else saved(name))[0]
    remote = json.loads(python("-m", "runtime_core", "inspect", "owner/tiny", "--json").stdout)
    local = inspect(hub.folder)
    keys = local.keys() - {"path", "judged_on"}
    assert {key: remote[key] for key in keys} == {key: local[key] for key in keys}
    assert "model.safetensors" not in downloads(hub)


DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}_scales": None}, f"lacks the tensor {DOWN}_scales"),
        ({f"{DOWN}_blocks": None}, f"lacks the tensor {DOWN}"),
        ({f"{DOWN}_bias": None}, f"lacks the tensor {DOWN}_bias"),
        ({f"{DOWN}_scales": torch.zeros(6, 64, 2, dtype=torch.uint8)}, "should have 16 bytes for each byte of"),
        ({f"{DOWN}_scales": torch.zeros(6, 64, 3)}, "should have 16 bytes for each byte of"),
        ({f"{DOWN}_scales": torch.full((6, 64, 3), 255, dtype=torch.uint8)}, f"{DOWN} holds NaN or infinite values"),
    ],
    ids=["no scales", "no blocks", "no bias", "too few scales", "scales as floats", "scales that are no numbers"],
)
def test_damaged_mxfp4(changes, message, mxfp4, tmp_path):
    edit_tensors(folder := shutil.copytree(mxfp4[0], tmp_path / "model"), changes)
    with pytest.raises(ModelError, match=re.escape(message)):
        LLM(folder, device="numpy")


def test_gpt_oss_in_bfloat16(tmp_path):
    folder = save_tiny(tmp_path, **FAMILIES["gpt-oss"], dtype=torch.bfloat16)
    assert_gives(load_reference(folder), folder)


def test_a_gguf_file_may_keep_yarns_ramp_unrounded(tmp_path):
    rope = FAMILIES["gpt-oss"]["rope_parameters"] | {"truncate": False}
    folder = save_tiny(tmp_path, **FAMILIES["gpt-oss"] | {"rope_parameters": rope})
    assert_gives(load_reference(folder), write_gguf(folder, tmp_path / "model.gguf"))


def test_gemma_4_as_it_was_published(case):
    """Such files state the full layers' sizes once, and have keys and values that no layer reads."""
    folder, reference = case("Gemma 4 with everything")
    restate(folder, without=["per_layer_config", "rope_parameters"], global_head_dim=32, num_global_key_value_heads=1)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.4.self_attn.{part}.weight": torch.ones(32, 64) for part in ("k_proj", "v_proj")}
    tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    save_file(tensors | {"model.audio_tower.output_proj.weight": torch.ones(2)}, folder / "model.safetensors")
    assert_gives(reference, folder)


def test_gemma_4_keeps_shared_kv_once_and_reads_its_table_once_a_step(saved, monkeypatch):
    folder, _ = saved("Gemma 4 E2B")
    graph, report = graph_of(folder), inspect(folder)
    assert (len(graph.find(ops.KVWrite)), len(graph.layer_inputs)) == (3, 6)
    assert not any("embed_tokens_per_layer" in weight.name for weight in graph.weights)
    keys = ("shared_kv_layers", "per_layer_input_width", "head_size", "windowed_head_size")
    assert [report[key] for key in keys] == [3, 32, 32, 16]
    reads, to_float = [], Weight.to_float
    with LLM(folder, device="numpy") as llm:
        monkeypatch.setattr(Weight, "to_float", lambda self, *rows: reads.append(self.name) or to_float(self, *rows))
        llm.generate(TOKENS, max_tokens=1)
    assert reads.count("model.embed_tokens_per_layer.weight") == 1


def test_latent_attention_in_an_older_gguf_file(case):
    def edit(writer):
        for layer in range(2):
            for part in ("k_b", "v_b"):
                del writer.tensors[0][f"blk.{layer}.attn_{part}.weight"]
            whole = tensors[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
            writer.add_tensor(f"blk.{layer}.attn_kv_b.weight", whole.numpy())
        for key in ("key", "value"):
            keys = writer.kv_data[0]
            keys[f"deepseek2.attention.{key}_length"] = keys.pop(f"deepseek2.attention.{key}_length_mla")

    folder, reference = case("DeepSeek-V3")
    tensors = load_file(folder / "model.safetensors")
    assert_gives(reference, write_gguf(folder, folder / "model.gguf", edit=edit))


def test_only_the_latent_is_cached(saved):
    assert inspect(saved("DeepSeek-V3")[0])["kv_bytes_per_token"] == 2 * (32 + 16) * 2


def test_deepseek_v2_is_refused_and_a_glm_that_names_no_router_is_not(case):
    def without(*parts):
        def edit(writer):
            for table in (writer.kv_data[0], writer.tensors[0]):
                for name in [name for name in table if any(part in name for part in parts)]:
                    del table[name]

        return write_gguf(folder, folder / f"{len(parts)}.gguf", edit=edit)

    folder, reference = case("GLM-4.7-Flash")
    assert_gives(reference, without("expert_gating_func"))
    with pytest.raises(UnsupportedError, match="a router that scores by 'softmax'"):
        LLM(without("expert_gating_func", "exp_probs_b"))


@pytest.mark.parametrize("name", ["Nemotron 3 Super", "Granite 4 H MoE"])
def test_mamba_2_under_the_names_that_transformers_has_in_memory_and_its_older_settings(name, case):
    folder, reference = case(name)
    save_file({key: each.clone() for key, each in reference.state_dict().items()}, folder / "model.safetensors")
    older = {key: value for key, value in FAMILIES[name].items() if key in ("hybrid_override_pattern", "layer_types")}
    restate(folder, without=["layers_block_type"], time_step_limit=[0.0, float("inf")], **older)
    assert_gives(reference, folder)


SPLITS = [(name, "layers") for name in LATEST_FAMILIES] + [
    (name, "experts")
    for name in ("gpt-oss", "Gemma 4 with everything", "DeepSeek-V3", "Nemotron 3 Super", "Granite 4 H MoE")
]


@pytest.mark.parametrize(
    ("name", "moved"),
    sweep(SPLITS, usually=[("Gemma 4 E2B", "layers"), ("Nemotron 3 Super", "experts")]),
)
def test_a_batch_and_a_cached_prefix_across_devices(name, moved, saved, probe):
    pytest.importorskip("runtime_core_cpu")
    folder, reference = saved(name)
    options = {"device": "probe=1,cpu"} if moved == "layers" else {"device": "probe", "cpu_moe": True}
    with LLM(folder, max_step_tokens=50, backend_options={"activations": "f32", "kv_type": "f32"}, **options) as llm:
        assert len(llm._worker.post(lambda engine: engine.scheduler.runners).result()) > 1
        for prompts in ([TOKENS + TOKENS[:20], TOKENS[5:12]], [TOKENS + TOKENS[:19] + [7] * 9]):
            results = llm.generate_batch(prompts, max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
            for prompt, result in zip(prompts, results, strict=True):
                expected = log_softmax(reference_logits(reference, prompt + result.token_ids))[len(prompt) - 1 : -1]
                np.testing.assert_allclose([each.logprob for each in result.logprobs], expected.max(axis=1), atol=1e-3)
    assert results[0].timings["cache_n"] >= 64


@pytest.mark.parametrize("name", sweep(LATEST_FAMILIES, usually=["DeepSeek-V3"]))
def test_a_quantised_gguf_file_gives_the_same_on_every_backend(name, saved, exact, tmp_path):
    path = write_gguf(saved(name)[0], tmp_path / "model.gguf", encode=quantised("Q8_0"))
    with LLM(path, device="numpy") as definition, LLM(path, **exact) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), definition.logits(TOKENS), atol=5e-4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt-oss", {"quantization_config": {"quant_method": "bitsandbytes"}}, "the quantisation 'bitsandbytes'"),
        ("gpt-oss", {"intermediate_size": 32}, "experts.gate_up_proj_bias has the shape [6, 192]"),
        ("gpt-oss", {"swiglu_limit": 0}, "swiglu_limit is 0"),
        ("Gemma 4 E2B", {"use_bidirectional_attention": "all"}, "bidirectional attention"),
        ("Gemma 4 E2B", {"num_kv_shared_layers": 4}, "num_kv_shared_layers is 4"),
        ("Gemma 4 E2B", {"num_kv_shared_layers": 6}, "num_kv_shared_layers is 6"),
        ("Gemma 4 E2B", {"per_layer_config": {"2": {"sliding_window": 9}}}, "'sliding_window' for a single layer"),
        ("Gemma 4 E2B", {"per_layer_config": {"full": 3}}, "per_layer_config is"),
        ("Gemma 4 E2B", {"hidden_size_per_layer_input": 16}, "embed_tokens_per_layer.weight has the shape"),
        ("Gemma 4 E2B", {"attention_k_eq_v": True}, "the tensor 'model.layers.2.self_attn.v_proj.weight'"),
        ("DeepSeek-V3", {"quantization_config": {"quant_method": "fp8"}}, "the quantisation 'fp8'"),
        ("DeepSeek-V3", {"quantization_config": {"quant_method": "mxfp4"}}, "the quantisation 'mxfp4'"),
        ("DeepSeek-V3", {"qk_rope_head_dim": 15}, "qk_rope_head_dim is 15"),
        ("DeepSeek-V3", {"v_head_dim": 16}, "kv_b_proj.weight has the shape [256, 32]"),
        ("Nemotron 3 Super", {"layers_block_type": ["mamba", "conv"]}, "layers of the type 'conv'"),
        ("Nemotron 3 Super", {"n_groups": 5}, "n_groups is 5, and should be a divisor of Mamba-2's 12 heads"),
        ("Nemotron 3 Super", {"mlp_hidden_act": "silu"}, "the activation 'silu'"),
        ("Nemotron 3 Super", {"moe_latent_size": None}, "mixer.experts.0.up_proj.weight has the shape [32, 32]"),
        ("Granite 4 H MoE", {"time_step_limit": [0.0, 0.1]}, "the time_step_limit [0.0, 0.1]"),
        ("Granite 4 H MoE", {"mamba_d_state": 32}, "mamba.in_proj.weight has the shape"),
    ],
    ids=str,
)
def test_a_wrong_or_unsupported_setting(name, changes, message, case):
    folder, _ = case(name)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=re.escape(message)):
        LLM(folder, device="numpy")


def test_fp8_is_named_also_where_no_setting_states_it(case):
    folder, _ = case("DeepSeek-V3")
    edit_tensors(folder, {"model.layers.0.mlp.up_proj.weight": torch.zeros(96, 64).to(torch.float8_e4m3fn)})
    with pytest.raises(UnsupportedError, match="the type F8_E4M3"):
        LLM(folder, device="numpy")
