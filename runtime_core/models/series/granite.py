"""Granite 3, and Granite 4, which may have Mamba-2 layers."""

from dataclasses import replace
from typing import Any

from runtime_core.formats import Settings
from runtime_core.models.family import Family, Mixture
from runtime_core.models.series.nemotron import mamba_layer_types


def _granite_rope_in_gguf(settings: Settings, layer: int) -> bool:
    return settings.get("rope_finetuned", bool) is not False  # llama.cpp uses this key to turn RoPE off


def _dense_width(settings: Settings) -> dict[str, Any]:
    """A Granite 4 without experts has only their shared MLP."""
    if settings.get("num_local_experts", int) or not settings.get("shared_intermediate_size", int):
        return {}
    return {"intermediate_size": settings.positive("shared_intermediate_size", int)}


def _granite4_settings(settings: Settings) -> dict[str, Any]:
    return _dense_width(settings) | {
        "layer_types": mamba_layer_types(settings.list_of("layer_types", str)),
        "mamba_num_heads": settings.positive("mamba_n_heads", int, 128),
        "mamba_width": settings.positive("mamba_expand", int, 2) * settings.positive("hidden_size", int),
        "ssm_state_size": settings.positive("mamba_d_state", int, 256),
        "n_groups": settings.positive("mamba_n_groups", int, 1),
        "conv_kernel": settings.positive("mamba_d_conv", int, 4),
    }


_WITH_SHARED_MLP = Mixture(optional=True, shared_width_setting="shared_intermediate_size")
_IN_GGUF = {"interleaved_rope": True, "rotated": _granite_rope_in_gguf, "restate": _dense_width}

GRANITE = Family(defaults={"attention_multiplier": 1.0}, multipliers=True, in_gguf=_IN_GGUF)

# llama.cpp converts a Granite 4 without Mamba-2 layers to this family or the one before.
GRANITE_MOE = replace(GRANITE, mixture=Mixture(), in_gguf=_IN_GGUF | {"mixture": _WITH_SHARED_MLP})

GRANITE4 = replace(
    GRANITE,
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024},
    restate=_granite4_settings,
    fused_projections=True,
    mixture=_WITH_SHARED_MLP,
    rotated=lambda settings, layer: settings.get("position_embedding_type", str) == "rope",
    recurrence="mamba",
    attends=lambda settings, layer: False,
    in_gguf=_IN_GGUF | {"fused_projections": False, "stores_log_rates": False},
)
