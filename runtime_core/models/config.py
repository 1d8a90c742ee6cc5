"""A decoder's layers and sizes, read from a checkpoint's settings and checked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from runtime_core.formats import Checkpoint, Settings
from runtime_core.formats.checkpoint import unsupported
from runtime_core.models.families import FAMILIES, Family
from runtime_core.models.layers import (
    AttentionMixer,
    DeltaNetMixer,
    DenseMLP,
    FeedForward,
    LatentAttentionMixer,
    Layer,
    MambaMixer,
    Mixer,
    MixtureOfExperts,
    MLPBesideExperts,
    ShortConvMixer,
)

MOST_LAYERS = 1024
_RECURRENT_MIXERS: dict[str, Callable[[Settings], Mixer]] = {
    "linear_attention": DeltaNetMixer.read,
    "conv": ShortConvMixer.read,
    "mamba": MambaMixer.read,
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    family: Family
    layers: tuple[Layer, ...]
    width: int  # of the residual stream
    epsilon: float  # of every norm
    softcap: float | None  # of the logits
    context: int  # the length that it was trained for
    embedding_factor: float
    logit_factor: float
    per_layer_width: int  # of each layer's own input, or 0
    mtp_layers: int  # of a multi-token prediction head, which follow the model's layers in its files

    @classmethod
    def read(cls, checkpoint: Checkpoint, ctx_size: int | None = None) -> "DecoderConfig":
        """Find the checkpoint's family and read its settings. `ctx_size` decides between LongRoPE's two tables."""
        family = _family(checkpoint)
        settings = checkpoint.settings.with_defaults(family.defaults)
        settings = settings.with_values(family.restate(settings))
        if checkpoint.format == "gguf":  # transformers has defaults for these, and GGUF has none
            settings.require("rms_norm_eps", float)
            settings.require("max_position_embeddings", int)
        return cls.of(settings, family, ctx_size)

    @classmethod
    def of(cls, settings: Settings, family: Family, ctx_size: int | None = None) -> "DecoderConfig":
        """Read the settings of a known family. This is where each layer's mixer and feed-forward are chosen."""
        _refuse_extensions(settings, family)
        if family.optional_qk_norm and not settings.get("use_qk_norm", bool):
            family = replace(family, qk_norm=None)
        count = settings.positive("num_hidden_layers", int)
        if count > MOST_LAYERS:
            raise settings.wrong("num_hidden_layers", f"at most {MOST_LAYERS}")
        mixers = _mixers(settings, family, count, ctx_size)
        feed_forwards = [
            None if family.single_sublayers and mixer else _feed_forward(settings, family, index)
            for index, mixer in enumerate(mixers)
        ]
        if isinstance(feed_forwards[0], MLPBesideExperts):
            family = replace(family, norms=family.norms._replace(before_feed_forward=None))
        capped = settings.get("final_logit_softcapping", float)
        width = settings.positive("hidden_size", int)

        def multiplier(name: str) -> float:
            return settings.positive(name, float, 1.0) if family.multipliers else 1.0

        return cls(
            family=family,
            layers=tuple(
                Layer(mixer=mixer, feed_forward=feed_forward, residual_factor=multiplier("residual_multiplier"))
                for mixer, feed_forward in zip(mixers, feed_forwards, strict=True)
            ),
            width=width,
            epsilon=settings.positive("rms_norm_eps", float, 1e-6),
            softcap=settings.positive("final_logit_softcapping", float) if capped else None,
            context=settings.positive("max_position_embeddings", int, 2048),
            embedding_factor=width**0.5 if family.scaled_embedding else multiplier("embedding_multiplier"),
            logit_factor=1 / multiplier("logits_scaling"),
            per_layer_width=settings.count("hidden_size_per_layer_input") if family.per_layer_inputs else 0,
            mtp_layers=min(settings.get("num_nextn_predict_layers", int) or 0, MOST_LAYERS),
        )

    @property
    def attention_mixers(self) -> list[AttentionMixer | LatentAttentionMixer]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionMixer | LatentAttentionMixer)]

    @property
    def expert_layers(self) -> list[int]:
        feed_forwards = enumerate(layer.feed_forward for layer in self.layers)
        return [index for index, each in feed_forwards if isinstance(each, MixtureOfExperts | MLPBesideExperts)]

    @property
    def longest_context(self) -> int | None:
        """The context beyond which the model needs other RoPE tables, and so must be loaded again."""
        limits = (mixer.rope.longest_context for mixer in self.attention_mixers if mixer.rope)
        return min(filter(None, limits), default=None)

    def describe(self) -> dict[str, Any]:
        """The sizes that `inspect` reports."""
        report: dict[str, Any] = {"layers": len(self.layers), "width": self.width}
        for layer in self.layers:
            report |= layer.describe()
        attention = self.attention_mixers
        windowed = [mixer for mixer in attention if mixer.window]
        for mixer in windowed:
            report |= {f"windowed_{key}": size for key, size in mixer.describe().items() if size != report[key]}
        if_any = {
            "recurrent_layers": sum(layer.mixer is not None for layer in self.layers) - len(attention),
            "shared_kv_layers": sum(isinstance(mixer, AttentionMixer) and mixer.shares_kv for mixer in attention),
            "per_layer_input_width": self.per_layer_width,
        }
        return report | {
            "epsilon": self.epsilon,
            "context": self.context,
            "window": max((mixer.window for mixer in windowed if mixer.window), default=None),
            "windowed_layers": len(windowed) or None,
            **{key: size for key, size in if_any.items() if size},
        }


def _family(checkpoint: Checkpoint) -> Family:
    if checkpoint.architecture not in FAMILIES:
        raise unsupported(checkpoint.path, f"the architecture {checkpoint.architecture!r:.60}", ", ".join(FAMILIES))
    family = FAMILIES[checkpoint.architecture]
    return replace(family, defaults={}, **family.in_gguf) if checkpoint.format == "gguf" else family


def _mixers(settings: Settings, family: Family, layers: int, ctx_size: int | None) -> list[Mixer | None]:
    if family.latent_attention:
        return [LatentAttentionMixer.read(settings, family, ctx_size=ctx_size)] * layers
    attention = AttentionMixer.read(settings, family, layers=layers, ctx_size=ctx_size)
    if family.recurrence is None:
        return list(attention)
    known = ["full_attention", family.recurrence, *(("mlp", "moe") if family.single_sublayers else ())]
    kinds = settings.list_of("layer_types", str)
    if others := set(kinds) - set(known):
        raise unsupported(settings.path, f"layers of the type {min(others)!r:.60}", " or ".join(known))
    if kinds and len(kinds) != layers:
        raise settings.wrong("layer_types", f"a list of {layers}")
    kinds = kinds or ["full_attention" if family.attends(settings, n) else family.recurrence for n in range(layers)]
    recurrent = {kind: read(settings) for kind, read in _RECURRENT_MIXERS.items() if kind in kinds}
    return [attention[n] if kind == "full_attention" else recurrent.get(kind) for n, kind in enumerate(kinds)]


def _feed_forward(settings: Settings, family: Family, layer: int) -> FeedForward:
    settings = family.layer_settings(settings, layer)
    mixture = family.mixture
    states_experts = settings.get("num_local_experts", int)
    if mixture is None and states_experts:
        families = ", ".join(name for name, each in FAMILIES.items() if each.mixture)
        raise unsupported(settings.path, "a mixture of experts in a dense architecture", families)
    if mixture is None or (mixture.optional and not states_experts) or not mixture.sparse(settings, layer):
        return DenseMLP.read(settings, family)
    moe = MixtureOfExperts.read(settings, family, mixture)
    return MLPBesideExperts(mlp=DenseMLP.read(settings, family), moe=moe) if mixture.beside_mlp else moe


def _refuse_extensions(settings: Settings, family: Family) -> None:
    quantization = settings.get("quantization_config", dict) or settings.get("quantization", dict)
    if quantization and (method := quantization.get("quant_method") or "mlx") != family.quantization:
        raise unsupported(settings.path, f"the quantisation {method!r:.60}", "plain weights, or GGUF")
    for setting, (what, alternative) in family.refuses.items():
        if settings.get(setting, int):
            raise unsupported(settings.path, what, alternative)
