"""Llama, and the families that are close to it."""

from runtime_core.formats import Settings
from runtime_core.models.families.family import POST_NORMS, Family, Mixture, every_layer


def _smollm_rope(settings: Settings, layer: int) -> bool:
    stated = settings.list_of("no_rope_layers", int)  # despite its name, 1 means RoPE
    if layer < len(stated):
        return bool(stated[layer])
    return (layer + 1) % settings.positive("no_rope_layer_interval", int, 4) > 0


def _smollm_window(settings: Settings, layer: int) -> bool:
    return bool(settings.get("use_sliding_window", bool)) and not _smollm_rope(settings, layer)


LLAMA = Family(in_gguf={"interleaved_rope": True, "mixture": Mixture(optional=True)})

MISTRAL = Family(defaults={"sliding_window": 4096, "num_key_value_heads": 8}, windowed=every_layer)

MIXTRAL = Family(
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    },
    windowed=every_layer,
    mixture=Mixture(),
)

MINISTRAL3 = Family(
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16_384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    },
    windowed=every_layer,
    scales_queries_by_position=True,
)

MISTRAL3 = Family(scales_queries_by_position=True, in_gguf={"interleaved_rope": True})

OLMO2 = Family(
    defaults={"rms_norm_eps": 1e-5},
    norms=POST_NORMS,
    qk_norm="row",
    in_gguf={"refuses": {"sliding_window": ("OLMo 3's sliding windows", "OLMo 2's full attention")}},
)

PHI3 = Family(
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
    fused_projections=True,
    partial_rope=True,
    windowed=every_layer,
    in_gguf={"windowed": None},  # llama.cpp ignores the key, which converters have filled in wrongly
)

SMOLLM3 = Family(
    defaults={"rope_theta": 2e6, "num_key_value_heads": 4, "max_position_embeddings": 32_768},
    windowed=_smollm_window,
    rotated=_smollm_rope,
    in_gguf={"interleaved_rope": True},
)
