"""A model with experts loads from every layout, or is refused with the tensor's or the setting's name."""

import re
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime_core import LLM, ModelError, UnsupportedError, inspect
from runtime_core.testing.subject import expect_close
from tests.support.convert import quantised, write_gguf
from tests.support.families import MIXTURES
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import edit_json, random_tokens, save_tiny

TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def make(name):
        folder = save_tiny(tmp_path_factory.mktemp("experts"), **MIXTURES[name])
        return folder, load_reference(folder)

    return make


@pytest.fixture
def case(saved, tmp_path):
    """Gives a family's folder, which the test may edit, and its model in transformers."""
    return lambda name: (shutil.copytree(saved(name)[0], tmp_path / "experts"), saved(name)[1])


def assert_gives(reference, model, **options):
    with LLM(model, **{"device": "numpy"} | options) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), reference_logits(reference, TOKENS), atol=5e-4)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def take_tensor(writer, name):
    return writer.tensors[0].pop(name).tensor


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3 MoE", "Granite MoE", "GLM-4.5-Air"])
def test_stacked_experts_under_the_names_that_transformers_has_in_memory(name, case):
    folder, reference = case(name)
    tensors = {key: tensor.clone() for key, tensor in reference.state_dict().items()}
    assert any(key.endswith("experts.gate_up_proj") for key in tensors)
    save_file(tensors, folder / "model.safetensors")
    assert_gives(reference, folder)


def test_experts_in_shards(case, exact):
    folder, reference = case("Qwen3 MoE")
    (folder / "model.safetensors").unlink()
    reference.save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 4
    assert_gives(reference, folder, **exact)


def test_a_split_gguf_file(case, exact):
    folder, reference = case("GLM-4.5-Air")
    write_gguf(folder, folder / "split.gguf", split_max_tensors=9)
    assert_gives(reference, next(folder.glob("split-00001-of-*")), **exact)


def test_a_gguf_file_with_gate_and_up_as_one_tensor(case):
    def fuse(writer):
        for layer in range(2):
            parts = [take_tensor(writer, f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
            writer.add_tensor(f"blk.{layer}.ffn_gate_up_exps.weight", np.concatenate(parts, axis=1))

    folder, reference = case("Qwen3 MoE")
    assert_gives(reference, write_gguf(folder, folder / "model.gguf", edit=fuse))


def test_mixtrals_first_gguf_files_with_a_tensor_for_each_expert(case):
    def unstack(writer):
        for name in [name for name in writer.tensors[0] if "_exps" in name]:
            for expert, matrix in enumerate(take_tensor(writer, name)):
                writer.add_tensor(name.replace("_exps", f".{expert}"), matrix)

    folder, reference = case("Mixtral")
    assert_gives(reference, write_gguf(folder, folder / "model.gguf", edit=unstack))


def test_glms_mtp_layer_is_left_out(case):
    def add_head(writer):
        writer.kv_data[0].pop("glm4moe.block_count")
        writer.add_block_count(4)
        writer.add_nextn_predict_layers(1)
        writer.add_tensor("blk.3.nextn.eh_proj.weight", np.zeros((64, 128), np.float32))

    folder, reference = case("GLM-4.5-Air")
    assert_gives(reference, write_gguf(folder, folder / "model.gguf", edit=add_head))
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.3.eh_proj.weight": torch.zeros(64, 128)}))
    with pytest.raises(UnsupportedError, match=r"model\.layers\.3\.eh_proj"):
        LLM(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert_gives(reference, folder)


@pytest.mark.parametrize("how", ["in the file", "at load"])
def test_quantised_experts_keep_their_router_in_floats(how, case, exact, caplog):
    folder, _ = case("Granite MoE")
    reference = load_reference(folder)
    for name, weight in reference.named_parameters():
        if weight.ndim > 1 and "router" not in name:
            weight.data = torch.from_numpy(gguf.dequantize(*quantised("Q8_0")(name, weight.detach().numpy())))
    if how == "at load":
        with LLM(folder, quantize="q8_0", **exact) as llm:
            expect_close(llm.logits(TOKENS), reference_logits(reference, TOKENS), 1e-3, "logits")
        assert "matrices stay" not in caplog.text
    else:
        assert_gives(reference, write_gguf(folder, folder / "model.gguf", encode=quantised("Q8_0")), **exact)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Mixtral", {"num_local_experts": 5}, "layers.0.block_sparse_moe.gate.weight has the shape [4, 64]"),
        ("Mixtral", {"intermediate_size": 64}, "block_sparse_moe.experts.0.w1.weight has the shape [96, 64]"),
        ("Mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5, and should be at most the 4 experts"),
        ("Mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("Mixtral", {"num_local_experts": 10**6}, "num_local_experts is 1000000, and should be at most 1024"),
        ("Mixtral", {"scoring_func": "sigmoid"}, "a router that scores by 'sigmoid'"),
        ("Granite MoE", {"intermediate_size": 32}, "block_sparse_moe.input_linear.weight has the shape [6, 192, 64]"),
        ("Granite MoE", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("Qwen3 MoE", {"mlp_only_layers": [1]}, "lacks the tensor model.layers.1.mlp.gate_proj.weight"),
        ("GLM-4.5-Air", {"n_shared_experts": 0}, "layers.1.mlp.shared_experts."),
        ("GLM-4.5-Air", {"n_group": 3}, "n_group is 3"),
        ("GLM-4.5-Air", {"n_group": 2, "topk_group": 3}, "topk_group is 3"),
        ("GLM-4.5-Air", {"n_group": 4, "topk_group": 1}, "num_experts_per_tok is 3, and should be at most the 2"),
        ("GLM-4.5-Air", {"use_qk_norm": True}, "lacks the tensor model.layers.0.self_attn.q_norm.weight"),
    ],
    ids=str,
)
def test_settings_that_disagree_with_the_tensors(name, changes, message, case):
    folder, _ = case(name)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=re.escape(message)):
        LLM(folder, device="numpy")


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w2.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT.format(0)), f"lacks the tensor {EXPERT.format(0)}"),
        (lambda tensors: tensors.pop(EXPERT.format(3)), f"lacks the tensor {EXPERT.format(3)}"),
        (lambda tensors: tensors.update({EXPERT.format(4): torch.zeros(64, 96)}), f"the tensor '{EXPERT.format(4)}'"),
        (lambda tensors: tensors.update({EXPERT.format(2): torch.zeros(96, 64)}), f"{EXPERT.format(2)} has the shape"),
        (lambda tensors: tensors.update({EXPERT.format(2): torch.zeros(64, 96).half()}), f"F16 for {EXPERT.format(2)}"),
    ],
    ids=["the first missing", "the last missing", "one too many", "transposed", "of another type"],
)
def test_one_wrong_expert(change, message, case):
    folder, _ = case("Mixtral")
    edit_tensors(folder, change)
    with pytest.raises(ModelError, match=re.escape(message)):
        LLM(folder, device="numpy")


@pytest.mark.parametrize(
    ("tensor", "kept"), [("ffn_up_exps.weight", 7), ("ffn_gate_inp.weight", 7), ("exp_probs_b.bias", 4)]
)
def test_a_gguf_tensor_with_too_few_experts(tensor, kept, case):
    folder, _ = case("GLM-4.5-Air")
    name = f"blk.2.{tensor}"
    path = write_gguf(folder, folder / "m.gguf", edit=lambda w: w.add_tensor(name, take_tensor(w, name)[:kept]))
    with pytest.raises(ModelError, match=rf"{name} has the shape \[{kept}"):
        LLM(path, device="numpy")


def test_settings_of_other_families_are_ignored_as_in_transformers(case, tiny_copy, tiny_reference):
    folder, reference = case("Mixtral")
    edit_json(tiny_copy / "config.json", num_experts=1)
    edit_json(folder / "config.json", routed_scaling_factor=2.5, n_shared_experts=1, norm_topk_prob=False)
    assert_gives(reference, folder)
    assert_gives(tiny_reference, tiny_copy)


def test_a_damaged_router_fails_the_request(case, backend):
    folder, _ = case("Qwen3 MoE")
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.gate.weight"][5].fill_(torch.nan))
    with LLM(folder, device=backend) as llm, pytest.raises(ModelError, match="NaN"):
        llm.generate(TOKENS, max_tokens=1)


def test_inspect_counts_total_and_active_weights(saved):
    folder, reference = saved("GLM-4.5 with groups")
    report, idle = inspect(folder), 2 * (8 - 3) * 3 * 32 * 64
    total = sum(tensor.numel() for tensor in reference.state_dict().values())
    assert (report["parameters"], report["active_parameters"]) == (total, total - idle)
    assert report["active_weight_bytes"] == 4 * (total - idle)
    sizes = [report[key] for key in ("experts", "active_experts", "shared_experts", "expert_width")]
    assert (sizes, report["fits"], report["runs_from_disk"]) == ([8, 3, 2, 32], True, False)
