"""The Qwens: dense, with experts, and with Gated DeltaNet layers."""

from dataclasses import replace

from runtime_core.formats import Settings
from runtime_core.models.family import Family, Mixture, every_layer


def _qwen_window(settings: Settings, layer: int) -> bool:
    first = settings.get("max_window_layers", int)
    return bool(settings.get("use_sliding_window", bool)) and layer >= (28 if first is None else first)


def _qwen_sparse(settings: Settings, layer: int) -> bool:
    is_due = (layer + 1) % settings.positive("decoder_sparse_step", int, 1) == 0
    return is_due and layer not in settings.list_of("mlp_only_layers", int)


def _qwen_attends(settings: Settings, layer: int) -> bool:
    return (layer + 1) % settings.positive("full_attention_interval", int, 4) == 0


QWEN2 = Family(defaults={"sliding_window": 4096}, qkv_biases=True, windowed=_qwen_window)
QWEN3 = Family(defaults={"sliding_window": 4096, "head_dim": 128}, qk_norm="head", windowed=_qwen_window)

QWEN3_MOE = Family(
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,  # GGUF has no such default: llama.cpp always renormalises
    },
    qk_norm="head",
    windowed=every_layer,
    mixture=Mixture(renormalises=True, width_setting="moe_intermediate_size", sparse=_qwen_sparse),
)

QWEN35 = Family(
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    gain_offset=1,
    qk_norm="head",
    gated_attention=True,
    partial_rope=True,
    recurrence="linear_attention",
    attends=_qwen_attends,
    in_gguf={"gain_offset": 0, "stores_log_rates": False, "tiled_value_heads": True},
)

QWEN35_MOE = replace(
    QWEN35,
    defaults={
        **QWEN35.defaults,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    mixture=Mixture(width_setting="moe_intermediate_size", gated_shared_expert=True),
)

QWEN3_NEXT = replace(
    QWEN35_MOE,
    defaults={**QWEN35_MOE.defaults, "num_experts_per_tok": 10},
    mixture=Mixture(
        renormalises=True, width_setting="moe_intermediate_size", sparse=_qwen_sparse, gated_shared_expert=True
    ),
    in_gguf={**QWEN35.in_gguf, "tiled_value_heads": False},
)
