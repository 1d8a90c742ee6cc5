"""LFM2, whose recurrent layers are short convolutions."""

from typing import Any

from runtime_core.formats import Settings
from runtime_core.models.family import Family, nothing


def _lfm2_attends(settings: Settings, layer: int) -> bool:
    return settings.get("full_attn_idxs", list) is None or layer in settings.list_of("full_attn_idxs", int)


def _lfm2_settings(settings: Settings) -> dict[str, Any]:
    width = settings.positive("block_ff_dim", int, settings.positive("intermediate_size", int, 12_288))
    if settings.get("block_auto_adjust_ff_dim", bool) is not False:
        width = int(2 * width / 3)
        if multiplier := settings.get("block_ffn_dim_multiplier", float):
            multiple = settings.positive("block_multiple_of", int, 256)
            width = -(-int(multiplier * width) // multiple) * multiple
    return {"intermediate_size": width, "rms_norm_eps": settings.positive("norm_eps", float, 1e-5)}


LFM2 = Family(
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1.0,
    },
    restate=_lfm2_settings,
    qk_norm="head",
    recurrence="conv",
    attends=_lfm2_attends,
    in_gguf={"restate": nothing, "refuses": {"sliding_window": ("sliding windows in LFM2", "full attention")}},
)
