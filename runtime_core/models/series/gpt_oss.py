"""gpt-oss."""

from runtime_core.models.family import Family, Mixture

GPT_OSS = Family(
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "num_experts_per_tok": 4,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    quantization="mxfp4",
    fused_projections=True,
    mixture=Mixture(clamped=True),
    windowed=lambda settings, layer: layer % 2 == 0,
    sinks=True,
    in_gguf={"fused_projections": False},
)
