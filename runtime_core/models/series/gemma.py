"""Gemma 3 and Gemma 4."""

from dataclasses import replace
from typing import Any

from runtime_core.formats import Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.models.family import SANDWICH_NORMS, Family, Mixture, listed_by_layer, nothing

_BY_LAYER = {"head_dim", "num_key_value_heads"}  # all that transformers reads from Gemma 4's `per_layer_config`


def _gemma_window(settings: Settings, layer: int) -> bool:
    return (layer + 1) % settings.positive("sliding_window_pattern", int, 6) > 0


def _gemma_query_size_in_gguf(settings: Settings) -> float | None:
    """GGUF has no key for this. llama.cpp recognises the one model that differs, 27B, by its number of layers."""
    width, heads = settings.positive("hidden_size", int), settings.positive("num_attention_heads", int)
    return width / heads if settings.get("num_hidden_layers", int) == 62 else None


def _is_windowed(settings: Settings, layer: int) -> bool:
    kinds = settings.list_of("layer_types", str)
    return kinds[layer] == "sliding_attention" if layer < len(kinds) else _gemma_window(settings, layer)


def _gemma4_settings(settings: Settings) -> dict[str, Any]:
    kinds = settings.list_of("layer_types", str)
    return {
        "layer_types": kinds and [*kinds[:-1], "full_attention"],
        "use_bidirectional_attention": settings.get("use_bidirectional_attention", str) not in (None, "vision"),
        "num_local_experts": settings.positive("num_experts", int) if settings.get("enable_moe_block", bool) else None,
        "num_experts_per_tok": settings.get("top_k_experts", int),
    }


def _gemma4_window(settings: Settings, layer: int) -> bool:
    return _is_windowed(settings, layer) and layer < settings.positive("num_hidden_layers", int) - 1


def _gemma4_layer(settings: Settings, layer: int) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if "per_layer_config" in settings.values:  # newer files have this in place of the two global settings
        listed = settings.get("per_layer_config", dict) or {}
        if not all(key.isdecimal() and isinstance(each, dict) for key, each in listed.items()):
            raise settings.wrong("per_layer_config", "some settings for each layer's number")
        own |= next((each for key, each in listed.items() if int(key) == layer), {})
        if others := own.keys() - _BY_LAYER:
            raise unsupported(settings.path, f"{min(others)!r:.60} for a single layer", "one value for all layers")
    elif not _gemma4_window(settings, layer):
        own["head_dim"] = settings.positive("global_head_dim", int, 512)
        if settings.get("attention_k_eq_v", bool) and settings.get("num_global_key_value_heads", int):
            own["num_key_value_heads"] = settings.positive("num_global_key_value_heads", int)
    first_shared = settings.positive("num_hidden_layers", int) - settings.count("num_kv_shared_layers")
    if settings.get("use_double_wide_mlp", bool) and layer >= first_shared:
        own["intermediate_size"] = 2 * settings.positive("intermediate_size", int)
    return own


def _gemma4_layer_in_gguf(settings: Settings, layer: int) -> dict[str, Any]:
    own: dict[str, Any] = listed_by_layer(settings, layer, "num_key_value_heads", "intermediate_size")
    if _is_windowed(settings, layer):
        own["head_dim"] = settings.positive("windowed_head_dim", int)
        own["rotary_dim"] = settings.get("windowed_rotary_dim", int)
    return own


GEMMA3 = Family(
    defaults={
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    },
    activation="gelu_pytorch_tanh",
    qk_norm="head",
    norms=SANDWICH_NORMS,
    gain_offset=1,
    scaled_embedding=True,
    windowed=_gemma_window,
    local_rope=True,
    query_size=lambda settings: settings.positive("query_pre_attn_scalar", float, 256.0),
    in_gguf={"gain_offset": 0, "query_size": _gemma_query_size_in_gguf},
)

GEMMA4 = replace(
    GEMMA3,
    defaults={
        **GEMMA3.defaults,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    },
    restate=_gemma4_settings,
    restate_layer=_gemma4_layer,
    gain_offset=0,
    mixture=Mixture(width_setting="moe_intermediate_size", optional=True, beside_mlp=True),
    per_layer_inputs=True,
    layer_scalars=True,
    query_size=lambda settings: 1,
    windowed=_gemma4_window,
    value_norm=True,
    shares_kv=True,
    in_gguf={"restate": nothing, "restate_layer": _gemma4_layer_in_gguf},
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    defaults={**GEMMA4.defaults, "sliding_window": 1024, "max_position_embeddings": 262_144},
    per_layer_inputs=False,
)
