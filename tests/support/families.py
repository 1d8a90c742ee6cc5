"""A tiny model of each family and RoPE scaling, as keywords of `save_tiny`. Windows and original contexts are short."""

import numpy as np

ORIGINAL_CONTEXT = 64
_ORIGINAL = {"original_max_position_embeddings": ORIGINAL_CONTEXT}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, **_ORIGINAL}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(1.2, 20, 8).tolist()}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
_PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_PARTIAL_LONGROPE = _PARTIAL | _ORIGINAL | {"rope_type": "longrope"} | {k: v[:6] for k, v in _LONGROPE.items()}
_BY_POSITION = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 8.0, "llama_4_scaling_beta": 0.5}
GEMMA = {"model_type": "gemma3_text", "head_dim": 32, "sliding_window": 24, "rope_parameters": _GEMMA_ROPE}
GEMMA |= {"num_hidden_layers": 7, "query_pre_attn_scalar": 32}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
_QWEN_MOE = {"model_type": "qwen3_moe", "head_dim": 32, "num_experts": 8, **_EXPERTS}
_GLM = {"model_type": "glm4_moe", "n_routed_experts": 8, "num_hidden_layers": 3, "num_mtp_layers": 0, **_EXPERTS}
_GRANITE = {"embedding_multiplier": 5, "residual_multiplier": 0.4, "attention_multiplier": 0.15, "logits_scaling": 2.5}

MIXTURES = {
    "Mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "Qwen3 MoE": _QWEN_MOE | {"norm_topk_prob": True},
    "Granite MoE": {"model_type": "granitemoe", "num_local_experts": 6, "tie_word_embeddings": True, **_GRANITE},
    "GLM-4.5-Air": _GLM | {"attention_bias": True, "head_dim": 32},
    "GLM-4.5 with groups": _GLM
    | {"use_qk_norm": True, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2},
}
# Two key heads serve six value heads: GGUF's tiling does nothing with one for each, and undoes itself with two.
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_DELTA |= {"num_hidden_layers": 4, "head_dim": 32, "rope_parameters": _PARTIAL | {"partial_rotary_factor": 0.25}}
_SHARED = {"num_experts": 8, "shared_expert_intermediate_size": 64, **_EXPERTS}
_AXES = {"rope_parameters": _DELTA["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}

HYBRIDS = {
    "Qwen3.5": {"model_type": "qwen3_5_text", **_DELTA, **_AXES},
    "Qwen3.5 MoE": {"model_type": "qwen3_5_moe_text", **_DELTA, **_AXES, **_SHARED},
    "Qwen3-Next": {"model_type": "qwen3_next", **_DELTA, **_SHARED},
    "LFM2": {"model_type": "lfm2", "num_hidden_layers": 4, "full_attn_idxs": [1, 2], "block_multiple_of": 32},
}
_GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 32}
_GPT_OSS |= {"sliding_window": 24, "rope_parameters": _YARN}
_GEMMA4 = {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
_GEMMA4 |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
_GEMMA4 |= {"final_logit_softcapping": 30.0}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
GEMMAS_4 = {
    "Gemma 4 E2B": _GEMMA4
    | {"num_hidden_layers": 6, "layer_types": 2 * _GEMMA4["layer_types"], "num_kv_shared_layers": 3}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 384, "use_double_wide_mlp": True},
    "Gemma 4 26B-A4B": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0, **_K_AS_V}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32},
    "Gemma 4 12B": _GEMMA4 | _K_AS_V | {"model_type": "gemma4_unified_text"},
}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 96, "n_routed_experts": 8, **_EXPERTS}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "first_k_dense_replace": 1}
LATENTS = {
    "GLM-4.7-Flash": _LATENT | {"model_type": "glm4_moe_lite", "v_head_dim": 64, "rms_norm_eps": 1e-6},
    "DeepSeek-V3": _LATENT
    | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2}
    | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
}
_NEMOTRON = {"model_type": "nemotron_h", "head_dim": 32, "mamba_num_heads": 12, "mamba_head_dim": 16, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 16, "chunk_size": 32}
_NEMOTRON_MOE = _NEMOTRON | _EXPERTS | {"moe_shared_expert_intermediate_size": 64, "routed_scaling_factor": 2.5}
_GRANITE4 = {"model_type": "granitemoehybrid", "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
_GRANITE4 |= {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], **_GRANITE}
_GRANITE4 |= {"shared_intermediate_size": 96, "num_local_experts": 0, "num_experts_per_tok": 0}
_GRANITE4_MOE = _GRANITE4 | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 3}
_NO_MAMBA = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
MAMBAS = {
    "Nemotron-H": _NEMOTRON | {"hybrid_override_pattern": "M-M*-"},
    "Nemotron 3 Nano": _NEMOTRON_MOE | {"hybrid_override_pattern": "MEM*E"},
    "Nemotron 3 Super": _NEMOTRON_MOE | {"hybrid_override_pattern": "EM*EEM", "moe_latent_size": 32},
    "Granite 4 H": _GRANITE4 | {"mamba_n_groups": 2},
    "Granite 4 H MoE": _GRANITE4_MOE | {"tie_word_embeddings": True},
}
LATEST_FAMILIES = {
    "gpt-oss": _GPT_OSS,
    **GEMMAS_4,
    **LATENTS,
    **MAMBAS,
    "Granite 4": _GRANITE4 | _NO_MAMBA,
    "Granite 4 MoE": _GRANITE4_MOE | _NO_MAMBA,
}
# What llama.cpp computes from the GGUF file is the same model.
FAMILIES = {
    "Llama 3": {"rope_parameters": _LLAMA3 | _ORIGINAL},
    "Llama with linear RoPE": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "Mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    "Qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "Qwen2.5 with YaRN": {"model_type": "qwen2", "rope_parameters": _YARN},
    "Qwen3": {"model_type": "qwen3", "head_dim": 32},
    "Gemma 3": GEMMA | {"final_logit_softcapping": 3.0},
    "Phi-3": {"model_type": "phi3"},
    "Phi-3 with LongRoPE": {
        "model_type": "phi3",
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **_LONGROPE, **_ORIGINAL},
        **_ORIGINAL,
    },
    "Phi-4-mini": {
        "model_type": "phi3",
        "rope_parameters": _PARTIAL_LONGROPE,
        "tie_word_embeddings": True,
        **_ORIGINAL,
    },
    "Phi-3 with partial RoPE": {"model_type": "phi3", "rope_parameters": _PARTIAL | {"partial_rotary_factor": 0.25}},
    "Ministral 3": {"model_type": "ministral3", "head_dim": 32, "rope_parameters": _BY_POSITION},
    "OLMo 2": {"model_type": "olmo2"},
    "Granite": {"model_type": "granite", **_GRANITE},
    **MIXTURES,
    **HYBRIDS,
    **LATEST_FAMILIES,
    "SmolLM3 with YaRN": {"model_type": "smollm3", "num_hidden_layers": 5, "rope_parameters": _YARN},
}
# These came after the first release, so they are also run on its tutorial plugin, and from GGUF on every backend.
NEWER_FAMILIES = ["Phi-4-mini", "Ministral 3", "OLMo 2", "Granite"]
# These have settings that llama.cpp's GGUF files drop.
ONLY_IN_FOLDERS = {
    "Mistral with a window": {"model_type": "mistral", "sliding_window": 40},
    "Qwen2 with a window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 33,
        "max_window_layers": 1,
    },
    "Ministral 3 with a window": FAMILIES["Ministral 3"] | {"sliding_window": 40},
    "Phi-3 with a window": {"model_type": "phi3", "sliding_window": 47},
    "Gemma 3 with its own scale": GEMMA
    | {"num_hidden_layers": 2, "query_pre_attn_scalar": 9, "sliding_window_pattern": 2},
    "SmolLM3 with listed layers": {
        "model_type": "smollm3",
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": 20,
    },
    "Qwen3 MoE with dense layers, not renormalised": _QWEN_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "GLM-4.5 not renormalised": _GLM | {"norm_topk_prob": False, "first_k_dense_replace": 0},
    "Mixtral with a window": MIXTURES["Mixtral"] | {"sliding_window": 40},
    "Qwen3.5 with values wider than keys, ending in a recurrent layer": HYBRIDS["Qwen3.5"]
    | {"linear_value_head_dim": 24, "layer_types": ["linear_attention", "full_attention"] + ["linear_attention"] * 2},
    "Qwen3-Next with a dense layer": HYBRIDS["Qwen3-Next"] | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "LFM2 with its width as stated": HYBRIDS["LFM2"] | {"block_auto_adjust_ff_dim": False, "conv_L_cache": 4},
    "gpt-oss with its own limit and ramp": _GPT_OSS
    | {"swiglu_limit": 2.0, "swiglu_alpha": 1.1, "rope_parameters": _YARN | {"truncate": False, "beta_fast": 4.0}},
    "Gemma 4 with everything": GEMMAS_4["Gemma 4 26B-A4B"] | GEMMAS_4["Gemma 4 E2B"] | {"num_kv_shared_layers": 2},
    "DeepSeek-V3 with whole queries, rotating halves": LATENTS["DeepSeek-V3"]
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.01}
    | {"rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "Granite 4 H with RoPE and biases": MAMBAS["Granite 4 H"]
    | {"position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_conv_bias": False, "intermediate_size": 8},
    "Granite 4 H without attention": _GRANITE4 | {"layer_types": None},
    "YaRN with its own ramp": {
        "rope_parameters": _YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.8}
    },
    "YaRN with two rates": {"rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
}
# Variants of the latest families that need nothing more of a backend, so that only the NumPy one usually runs them.
MINOR_VARIANTS = [
    *("gpt-oss with its own limit and ramp", "Gemma 4 12B", "Gemma 4 with everything", "GLM-4.7-Flash"),
    *("DeepSeek-V3 with whole queries, rotating halves", "Nemotron-H", "Nemotron 3 Nano", "Granite 4", "Granite 4 MoE"),
    *("Granite 4 H", "Granite 4 H with RoPE and biases", "Granite 4 H without attention"),
]
