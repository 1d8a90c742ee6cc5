"""DeepSeek-V3, and the GLMs, which have its router and in GLM-4.7-Flash its latent attention too."""

from dataclasses import replace
from typing import Any

from runtime_core.formats import Settings
from runtime_core.models.family import Family, Mixture


def _after_dense_layers(settings: Settings, layer: int) -> bool:
    return layer >= (settings.get("first_k_dense_replace", int) or 0)


def _listed_as_sparse(settings: Settings, layer: int) -> bool:
    kinds = settings.list_of("mlp_layer_types", str)
    return kinds[layer] == "sparse" if layer < len(kinds) else layer > 0


def _latent_settings_in_gguf(settings: Settings) -> dict[str, Any]:
    """Files with a whole `attn_kv_b` state a head's sizes under the usual keys, and newer ones under their own."""
    is_split = bool(settings.get("latent_head_dim", int))
    head_size = settings.positive("latent_head_dim" if is_split else "head_dim", int)
    mscale = 10 * (settings.get("mscale_all_dim", float) or 0)  # the converter stores a tenth of it
    return {
        "qk_nope_head_dim": head_size - settings.positive("qk_rope_head_dim", int),
        "v_head_dim": settings.positive("latent_value_dim" if is_split else "v_head_dim", int),
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }


_MIXTURE = Mixture(
    router="sigmoid",
    renormalises=False,
    width_setting="moe_intermediate_size",
    sparse=_after_dense_layers,
    shared_experts=True,
)

GLM4_MOE = Family(
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "partial_rotary_factor": 0.5,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    },
    qk_norm="head",
    optional_qk_norm=True,
    partial_rope=True,
    mixture=_MIXTURE,
)

DEEPSEEK_V3 = Family(
    defaults={
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "latent_norm_eps": 1e-6,  # no setting of transformers, which has this whatever `rms_norm_eps` says
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    },
    mixture=_MIXTURE,
    latent_attention=True,
    in_gguf={"restate": _latent_settings_in_gguf, "interleaved_rope": True},
)

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    defaults={
        **DEEPSEEK_V3.defaults,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202_752,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    },
    mixture=replace(_MIXTURE, sparse=_listed_as_sparse),
)
