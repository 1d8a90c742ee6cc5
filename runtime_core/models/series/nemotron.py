"""Nemotron-H and Nemotron 3, in which each layer is just one of Mamba-2, attention, an MLP and experts."""

from typing import Any

from runtime_core.formats import Settings
from runtime_core.models.family import Family, Mixture, Norms, listed_by_layer

_SAME_KIND = {"linear_attention": "mamba", "attention": "full_attention"}
_KIND_BY_LETTER = {"M": "mamba", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLDER_NAMES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_dt_limit": "time_step_limit"}


def mamba_layer_types(kinds: list[str]) -> list[str]:
    """transformers has two names for Mamba-2 layers, and two for attention."""
    return [_SAME_KIND.get(kind, kind) for kind in kinds]


def _settings(settings: Settings) -> dict[str, Any]:
    kinds = mamba_layer_types(settings.list_of("layers_block_type", str) or settings.list_of("layer_types", str))
    kinds = kinds or [_KIND_BY_LETTER.get(each, each) for each in settings.require("hybrid_override_pattern", str)]
    return {name: settings.values[older] for older, name in _OLDER_NAMES.items() if older in settings.values} | {
        "layer_types": kinds,
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": settings.positive("layer_norm_epsilon", float, 1e-5),
        "mamba_width": settings.positive("mamba_num_heads", int) * settings.positive("mamba_head_dim", int),
    }


def _settings_in_gguf(settings: Settings) -> dict[str, Any]:
    """A layer that has a feed-forward width has no mixer."""
    mixers, widths = settings.list_of("layer_types", str), settings.list_of("intermediate_size", int)
    if not 0 < len(mixers) <= len(widths):
        raise settings.wrong("intermediate_size" if mixers else "num_key_value_heads", "a number for each layer")
    feed_forward = "moe" if settings.get("num_local_experts", int) else "mlp"
    return {
        "layer_types": [feed_forward if width else mixer for mixer, width in zip(mixers, widths, strict=False)],
        "rms_norm_eps": settings.get("rms_norm_eps", float) or settings.get("layer_norm_epsilon", float),
    }


def _layer_in_gguf(settings: Settings, layer: int) -> dict[str, int]:
    return listed_by_layer(settings, layer, "intermediate_size", "moe_intermediate_size", "num_experts_per_tok")


NEMOTRON_H = Family(
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "moe_shared_expert_intermediate_size": 7688,
    },
    restate=_settings,
    norms=Norms(before_mixer="input_layernorm", before_feed_forward="input_layernorm"),
    activation="relu2",
    mixture=Mixture(
        router="sigmoid",
        renormalises=False,
        width_setting="moe_intermediate_size",
        sparse=lambda settings, layer: settings.list_of("layer_types", str)[layer] == "moe",
        shared_width_setting="moe_shared_expert_intermediate_size",
        latent=True,
    ),
    single_sublayers=True,
    rotated=lambda settings, layer: False,
    recurrence="mamba",
    in_gguf={"restate": _settings_in_gguf, "restate_layer": _layer_in_gguf, "stores_log_rates": False},
)
