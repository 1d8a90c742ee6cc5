"""What sets each family apart from Llama, as data for the one decoder. docs/adding-a-family.md shows how to add one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from runtime_core.formats import Settings

LayerRule = Callable[[Settings, int], bool]


class Norms(NamedTuple):
    """The names in transformers of a layer's norms. A norm after a sub-layer comes before the residual is added."""

    before_mixer: str | None = None
    after_mixer: str | None = None
    before_feed_forward: str | None = None
    after_feed_forward: str | None = None


PRE_NORMS = Norms(before_mixer="input_layernorm", before_feed_forward="post_attention_layernorm")
POST_NORMS = Norms(after_mixer="post_attention_layernorm", after_feed_forward="post_feedforward_layernorm")
SANDWICH_NORMS = POST_NORMS._replace(before_mixer="input_layernorm", before_feed_forward="pre_feedforward_layernorm")


def _every_layer(settings: Settings, layer: int) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """How a family's mixture of experts (MoE) differs from Mixtral's."""

    router: Literal["softmax", "sigmoid"] = "softmax"  # the second has a bias, groups and a factor
    renormalises: bool | None = None  # the default of `norm_topk_prob`; None if the family always renormalises
    width_setting: str = "intermediate_size"  # the setting that gives one expert's hidden width
    sparse: LayerRule = _every_layer  # the layers that have experts; the others have a dense MLP
    shared_experts: bool = False  # whether `n_shared_experts` more experts take every token
    optional: bool = False  # whether a model that states no experts is dense


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family differs from Llama.

    Biases, a fused QKV, a declared head size, tied embeddings and RoPE scaling need no field, since they are read
    from the files of any family.
    """

    defaults: Mapping[str, Any] = field(default_factory=dict)  # of config.json, where they differ from Llama's
    in_gguf: Mapping[str, Any] = field(default_factory=dict)  # the fields that differ in llama.cpp's form of it
    # Whole-number settings that mark a related model which we cannot run, each with what it means and what we can run.
    refuses: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    norms: Norms = PRE_NORMS
    gain_offset: float = 0  # added to every norm's stored gain
    scaled_embedding: bool = False  # whether embeddings are multiplied by the square root of the width
    activation: str = "silu"
    fused_projections: bool = False  # whether QKV is one tensor, and gate and up another
    multipliers: bool = False  # whether Granite's four factors apply: on embeddings, residuals, scores and logits
    mixture: Mixture | None = None

    qkv_biases: bool = False  # whether a file without them is damaged
    qk_norm: Literal["head", "row"] | None = None  # queries and keys are normalised before RoPE, by head or all at once
    optional_qk_norm: bool = False  # whether `use_qk_norm` must be true for that
    query_size: Callable[[Settings], float | None] = lambda settings: None  # scores are divided by its square root
    windowed: LayerRule | None = None  # the layers that take `sliding_window`, unless `layer_types` lists them

    rotated: LayerRule = _every_layer  # the layers that have RoPE
    partial_rope: bool = False  # whether `partial_rotary_factor` may leave the end of each head unrotated
    local_rope: bool = False  # whether windowed layers have a base of their own, and no scaling
    interleaved_rope: bool = False  # whether query and key rows are stored for RoPE on adjacent pairs
    scales_queries_by_position: bool = False  # whether `llama_4_scaling_beta` applies


def _qwen_window(settings: Settings, layer: int) -> bool:
    first = settings.get("max_window_layers", int)
    return bool(settings.get("use_sliding_window", bool)) and layer >= (28 if first is None else first)


def _gemma_window(settings: Settings, layer: int) -> bool:
    return (layer + 1) % settings.positive("sliding_window_pattern", int, 6) > 0


def _gemma_query_size_in_gguf(settings: Settings) -> float | None:
    """GGUF has no key for this. llama.cpp recognises the one model that differs, 27B, by its number of layers."""
    width, heads = settings.positive("hidden_size", int), settings.positive("num_attention_heads", int)
    return width / heads if settings.get("num_hidden_layers", int) == 62 else None


def _smollm_rope(settings: Settings, layer: int) -> bool:
    stated = settings.list_of("no_rope_layers", int)  # despite its name, 1 means RoPE
    if layer < len(stated):
        return bool(stated[layer])
    return (layer + 1) % settings.positive("no_rope_layer_interval", int, 4) > 0


def _smollm_window(settings: Settings, layer: int) -> bool:
    return bool(settings.get("use_sliding_window", bool)) and not _smollm_rope(settings, layer)


def _qwen_sparse(settings: Settings, layer: int) -> bool:
    is_due = (layer + 1) % settings.positive("decoder_sparse_step", int, 1) == 0
    return is_due and layer not in settings.list_of("mlp_only_layers", int)


def _after_dense_layers(settings: Settings, layer: int) -> bool:
    return layer >= (settings.get("first_k_dense_replace", int) or 0)


def _granite_rope_in_gguf(settings: Settings, layer: int) -> bool:
    return settings.get("rope_finetuned", bool) is not False  # llama.cpp uses this key to turn RoPE off


_GEMMA3 = Family(
    defaults={
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    },
    activation="gelu_pytorch_tanh",
    qk_norm="head",
    norms=SANDWICH_NORMS,
    gain_offset=1,
    scaled_embedding=True,
    windowed=_gemma_window,
    local_rope=True,
    query_size=lambda settings: settings.positive("query_pre_attn_scalar", float, 256.0),
    in_gguf={"gain_offset": 0, "query_size": _gemma_query_size_in_gguf},
)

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
    windowed=_every_layer,
    scales_queries_by_position=True,
)

_GRANITE = Family(
    defaults={"attention_multiplier": 1.0},
    multipliers=True,
    in_gguf={"interleaved_rope": True, "rotated": _granite_rope_in_gguf},
)

_GLM4_MOE = Family(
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
    mixture=Mixture(
        router="sigmoid",
        renormalises=False,
        width_setting="moe_intermediate_size",
        sparse=_after_dense_layers,
        shared_experts=True,
    ),
)

_QWEN3_MOE = Family(
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,  # GGUF has no such default: llama.cpp always renormalises
    },
    qk_norm="head",
    windowed=_every_layer,
    mixture=Mixture(renormalises=True, width_setting="moe_intermediate_size", sparse=_qwen_sparse),
)

# By `model_type` in config.json, and by `general.architecture` in a GGUF file, where Mixtral and most Mistrals are a
# "llama".
FAMILIES = {
    "llama": Family(in_gguf={"interleaved_rope": True, "mixture": Mixture(optional=True)}),
    "mistral": Family(defaults={"sliding_window": 4096, "num_key_value_heads": 8}, windowed=_every_layer),
    "mixtral": Family(
        defaults={
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131_072,
            "rope_theta": 1e6,
            "num_experts_per_tok": 2,
        },
        windowed=_every_layer,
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
    "qwen2": Family(defaults={"sliding_window": 4096}, qkv_biases=True, windowed=_qwen_window),
    "qwen3": Family(defaults={"sliding_window": 4096, "head_dim": 128}, qk_norm="head", windowed=_qwen_window),
    "qwen3_moe": _QWEN3_MOE,
    "qwen3moe": _QWEN3_MOE,
    "glm4_moe": _GLM4_MOE,
    "glm4moe": _GLM4_MOE,
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, mixture=Mixture()),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "phi3": Family(
        defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        fused_projections=True,
        partial_rope=True,
        windowed=_every_layer,
        in_gguf={"windowed": None},  # llama.cpp ignores the key, which converters have filled in wrongly
    ),
    "smollm3": Family(
        defaults={"rope_theta": 2e6, "num_key_value_heads": 4, "max_position_embeddings": 32_768},
        windowed=_smollm_window,
        rotated=_smollm_rope,
        in_gguf={"interleaved_rope": True},
    ),
}
