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


def _nothing(settings: Settings) -> dict[str, Any]:
    return {}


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
    gated_shared_expert: bool = False  # whether one more does, with a weight that depends on the token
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

    restate: Callable[[Settings], Mapping[str, Any]] = _nothing  # gives the settings that it states in its own way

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
    gated_attention: bool = False  # whether the query projection also gives a sigmoid gate for attention's result
    query_size: Callable[[Settings], float | None] = lambda settings: None  # scores are divided by its square root
    windowed: LayerRule | None = None  # the layers that take `sliding_window`, unless `layer_types` lists them

    rotated: LayerRule = _every_layer  # the layers that have RoPE
    partial_rope: bool = False  # whether `partial_rotary_factor` may leave the end of each head unrotated
    local_rope: bool = False  # whether windowed layers have a base of their own, and no scaling
    interleaved_rope: bool = False  # whether query and key rows are stored for RoPE on adjacent pairs
    scales_queries_by_position: bool = False  # whether `llama_4_scaling_beta` applies

    recurrence: Literal["linear_attention", "conv"] | None = None  # the kind of its other layers, as in `layer_types`
    attends: LayerRule = _every_layer  # the layers that have attention, unless `layer_types` lists them
    stores_log_rates: bool = True  # whether Gated DeltaNet's decay rates are stored as `A_log`, or as `-exp(A_log)`
    tiled_value_heads: bool = False  # see `GatedDelta.tiled`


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


def _qwen_attends(settings: Settings, layer: int) -> bool:
    return (layer + 1) % settings.positive("full_attention_interval", int, 4) == 0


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

_QWEN35 = Family(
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

_QWEN35_MOE = replace(
    _QWEN35,
    defaults={
        **_QWEN35.defaults,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    mixture=Mixture(width_setting="moe_intermediate_size", gated_shared_expert=True),
)

_QWEN3_NEXT = replace(
    _QWEN35_MOE,
    defaults={**_QWEN35_MOE.defaults, "num_experts_per_tok": 10},
    mixture=Mixture(
        renormalises=True, width_setting="moe_intermediate_size", sparse=_qwen_sparse, gated_shared_expert=True
    ),
    in_gguf={**_QWEN35.in_gguf, "tiled_value_heads": False},
)

_LFM2 = Family(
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
    in_gguf={"restate": _nothing, "refuses": {"sliding_window": ("sliding windows in LFM2", "full attention")}},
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
    "qwen3_5_text": _QWEN35,
    "qwen35": _QWEN35,
    "qwen3_5_moe_text": _QWEN35_MOE,
    "qwen35moe": _QWEN35_MOE,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3next": _QWEN3_NEXT,
    "lfm2": _LFM2,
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
