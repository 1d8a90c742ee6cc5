"""Translates the settings and tensor names of EAGLE-3 and DFlash heads, which each training tool saves differently."""

import re
from collections.abc import Callable
from dataclasses import replace

from runtime_core.formats.checkpoint import Checkpoint, Settings

_GGUF_SETTINGS = {
    "target_states": "target_layers",
    "output_multiplier": "logit_scale",
    "input_embedding_scale": "embedding_scale",
    "attention_value_scale": "attention.value_scale",
    **{name: name for name in ("norm_before_residual", "block_size", "sample_from_anchor", "vocab_size")},
    **{name: name for name in ("conv_kernel_size", "conv_group_size", "selector_top_k")},
}
_GGUF_TENSORS = {
    r"model\.(hidden|input)_norm": "enc.output_norm",
    r"model\.(fc|d2t)": r"\1",
    r"\.hidden_norm": ".attn_norm_2",
    r"attention_conv": "attn_conv",
    r"mlp_conv": "ffn_conv",
    r"\.base_kernel": "_base",
    r"\.kernel_projection": "_proj",
    r"model\.candidate_selector\.(\w+)_(codebook|projection)": r"selector_\1",
}


def head_settings(checkpoint: Checkpoint) -> Settings:
    """Return a head's settings with the nested groups flattened, under one set of names.

    `target_states` lists the target's layers whose inputs the head reads, if the file names them. A file that names
    layers by their outputs is converted.
    """
    settings = checkpoint.settings
    if checkpoint.format == "gguf":
        names = {name: f"{checkpoint.architecture}.{key}" for name, key in _GGUF_SETTINGS.items()}
        names["mask_token_id"] = "tokenizer.ggml.mask_token_id"
        return replace(settings, stored_names={**settings.stored_names, **names})
    for group in ("transformer_layer_config", "dflash_config"):
        settings = settings.with_values(settings.get(group, dict) or {})
    nested = Settings(settings.path, settings.get("eagle_config", dict) or {})
    key = "eagle_aux_hidden_state_layer_ids"
    by_input = settings.list_of(key, int) or settings.list_of("aux_hidden_state_layer_ids", int)
    by_output = settings.list_of("target_layer_ids", int) or nested.list_of(key, int)
    return settings.with_values({"target_states": by_input or [layer + 1 for layer in by_output]})


def head_names(checkpoint: Checkpoint) -> Callable[[str], str]:
    """Return a function from a tensor's name, as transformers would give it in a whole model, to its stored name."""

    def in_gguf(name: str) -> str:
        for pattern, replacement in _GGUF_TENSORS.items():
            name = re.sub(pattern, replacement, name)
        return checkpoint.stored_name(name)

    def plain(name: str) -> str:
        name = name.removeprefix("model.").replace("midlayer.", "layers.0.")
        return name.removesuffix(".weight") if "_codebook" in name else name

    stored = {plain(name): name for name in checkpoint.tensors}
    return in_gguf if checkpoint.format == "gguf" else lambda name: stored.get(plain(name), plain(name))
