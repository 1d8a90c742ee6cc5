"""What sets each family apart from Llama, as data for the one decoder. docs/adding-a-family.md shows how to add one."""

from runtime_core.models.families import deepseek, gemma, gpt_oss, granite, lfm2, llama, nemotron, qwen
from runtime_core.models.families.family import Family, Mixture

__all__ = ["FAMILIES", "Family", "Mixture"]

# By `model_type` in config.json, and by `general.architecture` in a GGUF file, where Mixtral and most Mistrals are a
# "llama".
FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "ministral3": llama.MINISTRAL3,
    "mistral3": llama.MISTRAL3,
    "olmo2": llama.OLMO2,
    "phi3": llama.PHI3,
    "smollm3": llama.SMOLLM3,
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
