"""What sets each family apart from Llama, as data for the one decoder. docs/adding-a-family.md shows how to add one."""

from runtime_core.formats import Settings
from runtime_core.models.family import POST_NORMS, Family, Mixture, every_layer
from runtime_core.models.series import deepseek, gemma, gpt_oss, granite, lfm2, nemotron, qwen

__all__ = ["FAMILIES", "Family"]


def _smollm_rope(settings: Settings, layer: int) -> bool:
    stated = settings.list_of("no_rope_layers", int)  # despite its name, 1 means RoPE
    if layer < len(stated):
        return bool(stated[layer])
    return (layer + 1) % settings.positive("no_rope_layer_interval", int, 4) > 0


def _smollm_window(settings: Settings, layer: int) -> bool:
    return bool(settings.get("use_sliding_window", bool)) and not _smollm_rope(settings, layer)


_MINISTRAL3 = Family(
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

# By `model_type` in config.json, and by `general.architecture` in a GGUF file, where Mixtral and most Mistrals are a
# "llama".
FAMILIES = {
    "llama": Family(in_gguf={"interleaved_rope": True, "mixture": Mixture(optional=True)}),
    "mistral": Family(defaults={"sliding_window": 4096, "num_key_value_heads": 8}, windowed=every_layer),
    "mixtral": Family(
        defaults={
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131_072,
            "rope_theta": 1e6,
            "num_experts_per_tok": 2,
        },
        windowed=every_layer,
        mixture=Mixture(),
    ),
    "ministral3": _MINISTRAL3,
    "mistral3": Family(scales_queries_by_position=True, in_gguf={"interleaved_rope": True}),
    "olmo2": Family(
        defaults={"rms_norm_eps": 1e-5},
        norms=POST_NORMS,
        qk_norm="row",
        in_gguf={"refuses": {"sliding_window": ("OLMo 3's sliding windows", "OLMo 2's full attention")}},
    ),
    "phi3": Family(
        defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        fused_projections=True,
        partial_rope=True,
        windowed=every_layer,
        in_gguf={"windowed": None},  # llama.cpp ignores the key, which converters have filled in wrongly
    ),
    "smollm3": Family(
        defaults={"rope_theta": 2e6, "num_key_value_heads": 4, "max_position_embeddings": 32_768},
        windowed=_smollm_window,
        rotated=_smollm_rope,
        in_gguf={"interleaved_rope": True},
    ),
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3_5_text": qwen.QWEN35,
    "qwen35": qwen.QWEN35,
    "qwen3_5_moe_text": qwen.QWEN35_MOE,
    "qwen35moe": qwen.QWEN35_MOE,
    "qwen3_next": qwen.QWEN3_NEXT,
    "qwen3next": qwen.QWEN3_NEXT,
    "lfm2": lfm2.LFM2,
    "glm4_moe": deepseek.GLM4_MOE,
    "glm4moe": deepseek.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "deepseek2": deepseek.DEEPSEEK_V3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "gpt-oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite.GRANITE4,
    "granitehybrid": granite.GRANITE4,
    "nemotron_h": nemotron.NEMOTRON_H,
    "nemotron_h_moe": nemotron.NEMOTRON_H,
    "gemma3": gemma.GEMMA3,
    "gemma3_text": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED,
}
