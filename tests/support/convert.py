"""Writes a model's folder as llama.cpp's converter would, with the `gguf` package and none of our own code."""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

from tests.support import convert_hybrids, convert_latest

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "ministral3": "mistral3"}
_ARCHITECTURES |= {"qwen3_moe": "qwen3moe", "glm4_moe": "glm4moe", **convert_hybrids.QWENS}
_ADJACENT_PAIRS = ("llama", "smollm3", "mistral3", "granite", "granitemoe", "granitehybrid")
_IN_FLOAT32 = re.compile(r"ffn_gate_inp|conv1d|conv\.conv|(bias|ssm_[ad]|ssm_norm\.weight)$")
_LFM2_GATE = "model.layers.0.feed_forward.w1.weight"
_MTP_PART = re.compile(r"model\.layers\.(\d+)\.(enorm|hnorm|eh_proj|embed_tokens|shared_head\.\w+)\.weight")
_OPTIONAL_SETTINGS = {
    "num_local_experts": "add_expert_count",
    "num_experts": "add_expert_count",
    "n_routed_experts": "add_expert_count",
    "num_experts_per_tok": "add_expert_used_count",
    "moe_intermediate_size": "add_expert_feed_forward_length",
    "n_shared_experts": "add_expert_shared_count",
    "first_k_dense_replace": "add_leading_dense_block_count",
    "routed_scaling_factor": "add_expert_weights_scale",
    "n_group": "add_expert_group_count",
    "topk_group": "add_expert_group_used_count",
    "embedding_multiplier": "add_embedding_scale",
    "residual_multiplier": "add_residual_scale",
    "attention_multiplier": "add_attention_scale",
    "logits_scaling": "add_logit_scale",
}
_SETTINGS = {
    "num_hidden_layers": "add_block_count",
    "hidden_size": "add_embedding_length",
    "intermediate_size": "add_feed_forward_length",
    "max_position_embeddings": "add_context_length",
    "num_attention_heads": "add_head_count",
    "num_key_value_heads": "add_head_count_kv",
    "rms_norm_eps": "add_layer_norm_rms_eps",
    "vocab_size": "add_vocab_size",
}


def quantised(type_name):
    """An `encode` for `write_gguf` that stores every matrix in one type."""
    return lambda name, values: (gguf.quantize(values, Type[type_name]), Type[type_name])


def write_gguf(folder, path, *, encode=None, edit=None, **writer_options):
    """`encode(name, values)` gives a matrix's data and type. `edit(writer)` may change anything before the writing."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    family = convert_latest.architecture(config) or _ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, family, **writer_options)
    config.setdefault("num_hidden_layers", len(config.get("layers_block_type", ())))
    layers, is_hybrid = config["num_hidden_layers"], family in ("lfm2", *convert_hybrids.QWENS.values())
    tensors = {convert_hybrids.as_a_further_layer(name, layers): values for name, values in _stacked_tensors(folder)}
    mtp_layers = int(f"model.layers.{layers}.eh_proj.weight" in tensors)
    config["num_hidden_layers"] += mtp_layers
    if family == "lfm2":
        config |= {"rms_norm_eps": config["norm_eps"], "intermediate_size": len(tensors[_LFM2_GATE])}
    for name, method in _SETTINGS.items():
        if name in config and (name, family) != ("num_key_value_heads", "lfm2"):
            getattr(writer, method)(config[name])
    if mtp_layers:
        writer.add_nextn_predict_layers(mtp_layers)
    if is_hybrid:
        convert_hybrids.add_settings(writer, config, mtp_layers)
    for name, method in _OPTIONAL_SETTINGS.items():
        if config.get(name) is not None:
            getattr(writer, method)(config[name])
    if family == "glm4moe":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config["norm_topk_prob"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    if not family.startswith("nemotron"):
        _add_rope(writer, config, head_size)
    if family in ("gemma3", "phi3"):
        writer.add_sliding_window(config["sliding_window"] or 0)
    if cap := config.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(cap)
    _add_vocabulary(writer, folder)
    if converter := convert_latest.CONVERTERS.get(config["model_type"]):
        tensors = {name: np.ascontiguousarray(values) for name, values in converter(writer, config, tensors)}

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for source, values in convert_hybrids.converted(tensors.items(), config) if is_hybrid else tensors.items():
        name = names.get_name(source, (".weight", ".bias", ".scale"))
        if part := _MTP_PART.fullmatch(source):
            name = f"blk.{part[1]}.nextn.{part[2].replace('.', '_')}.weight"
        if family in ("glm4moe", "gpt-oss", *convert_hybrids.QWENS.values()):
            name = name.replace("ffn_norm", "post_attention_norm")
        if family == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if family in _ADJACENT_PAIRS and (".attn_q." in name or ".attn_k." in name):
            values = values[adjacent_pairs(len(values), head_size)]
        is_matrix = values.ndim > 1 and not _IN_FLOAT32.search(name)
        data, stored_type = (encode or quantised("F32"))(name, values) if is_matrix else (values, None)
        writer.add_tensor(name, data, raw_dtype=stored_type)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _stacked_tensors(folder):
    """Yield the folder's tensors, with each projection of a layer's experts as one."""
    experts = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        layer = name.partition(".block_sparse_moe.")[0]
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts.setdefault(match[1] + match[3], {})[int(match[2])] = values
        elif name.endswith("_moe.input_linear.weight"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield f"{layer}.mlp.experts.{part}_proj.weight", half.copy()
        else:
            yield name.replace("e_score_correction_bias", "e_score_correction.bias"), values
    for name, matrices in experts.items():
        yield name, np.stack([matrices[index] for index in range(len(matrices))])


def adjacent_pairs(rows, head_size):
    """The order in which GGUF stores query and key rows: each row of a head's first half, then its RoPE partner."""
    row = np.arange(rows)
    within = row % head_size
    return row - within + within // 2 + within % 2 * (head_size // 2)


def _add_rope(writer, config, head_size):
    rope = config.get("rope_parameters", config)
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_size * rope.get("partial_rotary_factor", 1)))
    if config["model_type"] == "ministral3":
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(math.log(config["max_position_embeddings"], original) ** 0.5)
        for table in ("long", "short"):
            writer.add_tensor(f"rope_factors_{table}.weight", np.float32(rope[f"{table}_factor"]))
    if kind == "llama3":
        scaled = LlamaRotaryEmbedding(LlamaConfig(**config)).inv_freq.numpy()
        plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", np.float32(plain / scaled))


def _add_vocabulary(writer, folder):
    pipeline = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = {index: (text, gguf.TokenType.NORMAL) for text, index in pipeline["model"]["vocab"].items()}
    for added in pipeline["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    texts, kinds = zip(*(tokens[index] for index in range(len(tokens))), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
