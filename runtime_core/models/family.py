"""The ways in which a family may differ from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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


def nothing(settings: Settings) -> dict[str, Any]:
    return {}


def every_layer(settings: Settings, layer: int) -> bool:
    return True


def listed_by_layer(settings: Settings, layer: int, *names: str) -> dict[str, int]:
    """This layer's values of those whole-number settings that a GGUF file lists for each layer."""
    lists = {name: values for name in names if len(values := settings.list_of(name, int)) > 1}
    for name, values in lists.items():
        if layer >= len(values):
            raise settings.wrong(name, "one number, or one for each layer")
    return {name: values[layer] for name, values in lists.items()}


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """How a family's mixture of experts (MoE) differs from Mixtral's."""

    router: Literal["softmax", "sigmoid"] = "softmax"  # the second has a bias, groups and a factor
    renormalises: bool | None = None  # the default of `norm_topk_prob`; None if the family always renormalises
    width_setting: str = "intermediate_size"  # the setting that gives one expert's hidden width
    sparse: LayerRule = every_layer  # the layers that have experts; the others have a dense MLP
    shared_experts: bool = False  # whether `n_shared_experts` more experts take every token
    gated_shared_expert: bool = False  # whether one more does, with a weight that depends on the token
    shared_width_setting: str | None = None  # gives the hidden width of one shared MLP, if the model has that
    optional: bool = False  # whether a model that states no experts is dense
    clamped: bool = False  # whether its experts are `ClampedExperts`, and its router has a bias
    latent: bool = False  # whether `moe_latent_size` may narrow the rows that its experts take and give
    beside_mlp: bool = False  # whether a layer with experts keeps its dense MLP, as in Gemma 4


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

    restate: Callable[[Settings], Mapping[str, Any]] = nothing  # gives the settings that it states in its own way
    restate_layer: Callable[[Settings, int], Mapping[str, Any]] = lambda settings, layer: {}  # and those of one layer
    quantization: str | None = None  # the `quant_method` that its safetensors may have

    norms: Norms = PRE_NORMS
    gain_offset: float = 0  # added to every norm's stored gain
    scaled_embedding: bool = False  # whether embeddings are multiplied by the square root of the width
    activation: str = "silu"
    fused_projections: bool = False  # whether QKV is one tensor, and gate and up another
    multipliers: bool = False  # whether Granite's four factors apply: on embeddings, residuals, scores and logits
    mixture: Mixture | None = None
    single_sublayers: bool = False  # whether a layer has only the mixer or the feed-forward that `layer_types` names
    per_layer_inputs: bool = False  # whether `hidden_size_per_layer_input` applies
    layer_scalars: bool = False  # whether each layer's result is multiplied by a stored number

    qkv_biases: bool = False  # whether a file without them is damaged
    qk_norm: Literal["head", "row"] | None = None  # queries and keys are normalised before RoPE, by head or all at once
    optional_qk_norm: bool = False  # whether `use_qk_norm` must be true for that
    gated_attention: bool = False  # whether the query projection also gives a sigmoid gate for attention's result
    query_size: Callable[[Settings], float | None] = lambda settings: None  # scores are divided by its square root
    windowed: LayerRule | None = None  # the layers that take `sliding_window`, unless `layer_types` lists them
    sinks: bool = False  # see `SinkAttention`
    value_norm: bool = False  # whether each head's values are normalised, with no gain
    shares_kv: bool = False  # whether `num_kv_shared_layers` and `attention_k_eq_v` apply
    latent_attention: bool = False  # see `LatentAttention`

    rotated: LayerRule = every_layer  # the layers that have RoPE
    partial_rope: bool = False  # whether `partial_rotary_factor` may leave the end of each head unrotated
    local_rope: bool = False  # whether windowed layers have a base of their own, and no scaling
    interleaved_rope: bool = False  # whether query and key rows are stored for RoPE on adjacent pairs
    scales_queries_by_position: bool = False  # whether `llama_4_scaling_beta` applies

    recurrence: Literal["linear_attention", "conv", "mamba"] | None = None  # its other layers' name in `layer_types`
    attends: LayerRule = every_layer  # the layers that have attention, unless `layer_types` lists them
    stores_log_rates: bool = True  # whether recurrent layers' decay rates are stored as `A_log`, or as `-exp(A_log)`
    tiled_value_heads: bool = False  # see `GatedDelta.tiled`

    def layer_settings(self, settings: Settings, layer: int) -> Settings:
        own = self.restate_layer(settings, layer)
        return settings.with_values(own) if own else settings
