"""What llama.cpp's converter does besides for gpt-oss, Gemma 4, latent attention and Mamba-2.

Each function writes the family's own keys over the common ones, and returns its tensors under names that `gguf` knows.
"""

import re

import gguf
import numpy as np


def architecture(config):
    match config["model_type"]:
        case "nemotron_h":
            return "nemotron_h_moe" if "moe" in config["layers_block_type"] else "nemotron_h"
        case "granitemoehybrid" if "linear_attention" in config["layer_types"]:
            return "granitehybrid"
        case "granitemoehybrid":
            return "granitemoe" if config["num_local_experts"] else "granite"
        case "gemma4_text" | "gemma4_unified_text":
            return "gemma4"
        case "deepseek_v3" | "glm4_moe_lite":
            return "deepseek2"
        case "gpt_oss":
            return "gpt-oss"


def _gpt_oss(writer, config, tensors):
    writer.add_sliding_window(config["sliding_window"])
    writer.add_expert_feed_forward_length(config["intermediate_size"])
    if "truncate" in config["rope_parameters"]:
        writer.add_bool("gpt-oss.rope.scaling.yarn_truncate", config["rope_parameters"]["truncate"])
    for name, values in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\w+)_proj(_bias)?", name):
            parts = found[2].split("_")
            values = values if found[3] else values.swapaxes(1, 2)
            for index, part in enumerate(parts):
                yield f"{found[1]}.{part}_proj.{'bias' if found[3] else 'weight'}", values[:, index :: len(parts)]
        else:
            yield name.replace("sinks", "sinks.weight"), values


def _gemma4(writer, config, tensors):
    windowed = [kind == "sliding_attention" for kind in config["layer_types"]]
    full = config | next(iter(config["per_layer_config"].values()))
    first_shared = len(windowed) - config["num_kv_shared_layers"]
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(windowed)
    writer.add_shared_kv_layers(config["num_kv_shared_layers"])
    writer.add_embedding_length_per_layer_input(config.get("hidden_size_per_layer_input", 0))
    writer.add_head_count_kv([(config if each else full)["num_key_value_heads"] for each in windowed])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"gemma4.{key}", full["head_dim"])
        writer.add_uint32(f"gemma4.{key}_swa", config["head_dim"])
    if config["use_double_wide_mlp"]:
        width = config["intermediate_size"]
        writer.add_feed_forward_length([width * (1 + (layer >= first_shared)) for layer in range(len(windowed))])
    if config.get("enable_moe_block"):
        writer.add_expert_used_count(config["top_k_experts"])
    rotated = full["head_dim"] * config["rope_parameters"]["full_attention"]["partial_rotary_factor"] / 2
    yield "rope_freqs.weight", np.float32(np.where(np.arange(full["head_dim"] // 2) < rotated, 1, 1e30))
    scales = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    for name, values in tensors.items():
        if found := re.fullmatch(r"model\.layers\.(\d+)\.(router\.\w*scale)", name):
            yield f"blk.{found[1]}.{scales[found[2]]}", values
        else:
            yield name.removesuffix(".weight") + ".weight", values


def _latent(writer, config, tensors):
    heads, plain, rotated = (config[key] for key in ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim"))
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(config["q_lora_rank"])
    writer.add_kv_lora_rank(config["kv_lora_rank"])
    writer.add_key_length(config["kv_lora_rank"] + rotated)
    writer.add_value_length(config["kv_lora_rank"])
    writer.add_key_length_mla(plain + rotated)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rotated)
    writer.add_leading_dense_block_count(config.get("first_k_dense_replace", 1))
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_norm(config["norm_topk_prob"])
    if mscale := config["rope_parameters"].get("mscale_all_dim"):
        writer.add_rope_scaling_yarn_log_mul(0.1 * mscale)
    for name, values in tensors.items():
        if "kv_b_proj" in name:
            by_head = values.reshape(heads, -1, values.shape[1])
            yield name.replace("kv_b", "k_b"), by_head[:, :plain].swapaxes(1, 2)
            yield name.replace("kv_b", "v_b"), by_head[:, plain:]
        else:
            yield name, values


def _granite4(writer, config, tensors):
    kinds, experts = config["layer_types"], config["num_local_experts"]
    writer.add_head_count_kv([config["num_key_value_heads"] * (kind == "full_attention") for kind in kinds])
    writer.add_rope_scaling_finetuned("linear_attention" not in kinds)
    writer.add_expert_shared_feed_forward_length(config["shared_intermediate_size"])
    sizes = (config[f"mamba_{key}"] for key in ("d_conv", "d_state", "n_groups", "n_heads", "d_head"))
    for name, values in _mamba(writer, tensors, *sizes):
        if found := re.fullmatch(r"model\.layers\.(\d+)\.shared_mlp\.(in|out)put_linear\.weight", name):
            parts = ["gate", "up"] if found[2] == "in" else ["down"]
            for part, rows in zip(parts, np.split(values, len(parts)), strict=True):
                yield f"blk.{found[1]}.ffn_{part}{'_shexp' if experts else ''}.weight", rows
        else:
            yield name, values


def _nemotron(writer, config, tensors):
    kinds, has_experts = config["layers_block_type"], writer.arch == "nemotron_h_moe"
    width = config["moe_intermediate_size" if has_experts else "intermediate_size"]
    writer.add_head_count_kv([config["num_key_value_heads"] * (kind == "full_attention") for kind in kinds])
    writer.add_feed_forward_length([width * (kind in ("mlp", "moe")) for kind in kinds])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_expert_shared_feed_forward_length(config["moe_shared_expert_intermediate_size"])
    writer.add_expert_weights_norm(config["norm_topk_prob"])
    if config["moe_latent_size"]:
        writer.add_moe_latent_size(config["moe_latent_size"])
    for key in [] if has_experts else [key for key in writer.kv_data[0] if ".expert_" in key]:
        del writer.kv_data[0][key]
    keys = ("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads", "mamba_head_dim")
    for name, values in _mamba(writer, tensors, *(config[key] for key in keys)):
        if ".experts." in name:
            name = name.replace("backbone.", "model.").replace(".mixer.", ".mlp.")
        yield name, values


def _mamba(writer, tensors, taps, state_size, groups, heads, head_size):
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_state_size(state_size)
    writer.add_ssm_group_count(groups)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * head_size)
    for name, values in tensors.items():
        if name.endswith("conv1d.weight"):
            values = values[:, 0]
        elif name.endswith((".A_log", ".D")):
            values = (values if name.endswith(".D") else -np.exp(values))[:, None]
        elif name.endswith(("mamba.norm.weight", "mixer.norm.weight")):
            values = values.reshape(groups, -1)
        yield name.replace("dt_bias", "dt_proj.bias"), values


CONVERTERS = {
    "gpt_oss": _gpt_oss,
    "gemma4_text": _gemma4,
    "gemma4_unified_text": _gemma4,
    "deepseek_v3": _latent,
    "glm4_moe_lite": _latent,
    "granitemoehybrid": _granite4,
    "nemotron_h": _nemotron,
}
