"""What llama.cpp's converter does besides for models with recurrent layers, and for MTP heads."""

import re

import numpy as np

QWENS = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
_MTP_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def add_settings(writer, config, mtp_layers):
    kinds = config["layer_types"]
    if config["model_type"] == "lfm2":
        writer.add_shortconv_l_cache(config["conv_L_cache"])
        return writer.add_head_count_kv([config["num_key_value_heads"] * (kind != "conv") for kind in kinds])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_full_attention_interval(kinds.index("full_attention") + 1)
    if "shared_expert_intermediate_size" in config:
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    if sections := config["rope_parameters"].get("mrope_section"):
        writer.add_rope_dimension_sections([*sections, 0])
    recurrent = [kind == "linear_attention" for kind in kinds] + [False] * mtp_layers
    return writer.add_array(f"{writer.arch}.attention.recurrent_layers", recurrent)


def as_a_further_layer(name, layers):
    """Qwen's name for a tensor of its MTP head, as that of a layer after the model's own."""
    name = re.sub(r"^mtp\.(\w+)(?=\.weight)", lambda match: f"mtp.layers.0.{_MTP_PARTS[match[1]]}", name)
    return name.replace("mtp.layers.0.", f"model.layers.{layers}.")


def converted(tensors, config):
    """Yield a hybrid's tensors with the values that its GGUF file has, and names that `gguf` knows."""
    is_qwen = config["model_type"] in QWENS
    for name, values in tensors:
        if values.ndim == 3 and ".conv" in name:
            values = values[:, 0]
        elif name.endswith("A_log"):
            values = -np.exp(values)
        elif name.endswith("shared_expert_gate.weight"):
            values = values[0]
        elif is_qwen and name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        if "in_proj_qkvz" in name:
            keys, heads = config["linear_key_head_dim"], config["linear_num_key_heads"]
            by_head = values.reshape(heads, -1, values.shape[1])
            ends = [keys, 2 * keys, keys + by_head.shape[1] // 2]
            *qkv, z = (part.reshape(-1, values.shape[1]) for part in np.split(by_head, ends, axis=1))
            yield name.replace("qkvz", "qkv"), np.vstack(qkv)
            yield name.replace("qkvz", "z"), z
        else:
            tiles = config["model_type"].startswith("qwen3_5") and re.search(r"linear_attn\.(?!norm)", name)
            yield name.replace("dt_bias", "dt_proj.bias"), _tiled(name, values, config) if tiles else values


def _tiled(name, values, config):
    """Value head j becomes the source's `(j % key heads) * ratio + j // key heads`."""
    key_heads = config["linear_num_key_heads"]
    axis = int("out_proj" in name)
    first = 2 * key_heads * config["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    order = np.arange(values.shape[axis])
    by_head = order[first:].reshape(key_heads, config["linear_num_value_heads"] // key_heads, -1)
    return np.take(values, np.concatenate([order[:first], by_head.swapaxes(0, 1).ravel()]), axis)


def join(writer, first, second, joined):
    """Join two tensors of every layer that has both, as newer files do. Call it from `write_gguf`'s `edit`."""
    tensors = writer.tensors[0]
    for name in [name for name in tensors if f".{first}." in name and name.replace(first, second) in tensors]:
        parts = [tensors.pop(each) for each in (name, name.replace(first, second))]
        values = np.vstack([part.tensor for part in parts])
        writer.add_tensor(name.replace(first, joined), values, raw_dtype=parts[0].dtype)
