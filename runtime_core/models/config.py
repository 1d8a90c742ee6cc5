"""A decoder's layers and sizes, read from a checkpoint's settings and checked."""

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
    Layer,
    Mixer,
    MixtureOfExperts,
    ShortConvMixer,
)

_MOST_LAYERS = 1024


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
        if count > _MOST_LAYERS:
            raise settings.wrong("num_hidden_layers", f"at most {_MOST_LAYERS}")
        feed_forwards = _feed_forwards(settings, family, count)
        mixers = _mixers(settings, family, count, ctx_size)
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
            mtp_layers=min(settings.get("num_nextn_predict_layers", int) or 0, _MOST_LAYERS),
        )

    @property
    def attention_mixers(self) -> list[AttentionMixer]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionMixer)]

    @property
    def expert_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if isinstance(layer.feed_forward, MixtureOfExperts)]

    @property
    def longest_context(self) -> int | None:
        """The context beyond which the model needs other RoPE tables, and so must be loaded again."""
        limits = (mixer.rope.longest_context for mixer in self.attention_mixers if mixer.rope)
        return min(filter(None, limits), default=None)

    def describe(self) -> dict[str, Any]:
        """The sizes that `inspect` reports."""
        report: dict[str, Any] = {"layers": len(self.layers), "width": self.width}
        for layer in self.layers:
            report |= layer.feed_forward.describe() | layer.mixer.describe()
        windows = [mixer.window for mixer in self.attention_mixers if mixer.window]
        recurrent = len(self.layers) - len(self.attention_mixers)
        return report | {
            "epsilon": self.epsilon,
            "context": self.context,
            "window": max(windows, default=None),
            "windowed_layers": len(windows) or None,
            **({"recurrent_layers": recurrent} if recurrent else {}),
        }


def _family(checkpoint: Checkpoint) -> Family:
    if checkpoint.architecture not in FAMILIES:
        raise unsupported(checkpoint.path, f"the architecture {checkpoint.architecture!r:.60}", ", ".join(FAMILIES))
    family = FAMILIES[checkpoint.architecture]
    return replace(family, defaults={}, **family.in_gguf) if checkpoint.format == "gguf" else family


def _mixers(settings: Settings, family: Family, layers: int, ctx_size: int | None) -> list[Mixer]:
    attention = AttentionMixer.read(settings, family, layers=layers, ctx_size=ctx_size)
    if family.recurrence is None:
        return list(attention)
    kinds = settings.list_of("layer_types", str)
    if others := set(kinds) - {"full_attention", family.recurrence}:
        what = f"layers of the type {min(others)!r:.60}"
        raise unsupported(settings.path, what, f"full_attention or {family.recurrence}")
    if kinds and len(kinds) != layers:
        raise settings.wrong("layer_types", f"a list of {layers}")
    attends = [kind == "full_attention" for kind in kinds] or [family.attends(settings, n) for n in range(layers)]
    recurrent = ShortConvMixer.read(settings) if family.recurrence == "conv" else DeltaNetMixer.read(settings)
    return [mixer if has_attention else recurrent for mixer, has_attention in zip(attention, attends, strict=True)]


def _feed_forwards(settings: Settings, family: Family, layers: int) -> list[FeedForward]:
    mixture = family.mixture
    states_experts = settings.get("num_local_experts", int)
    if mixture is None and states_experts:
        families = ", ".join(name for name, each in FAMILIES.items() if each.mixture)
        raise unsupported(settings.path, "a mixture of experts in a dense architecture", families)
    if mixture is None or (mixture.optional and not states_experts):
        return [DenseMLP.read(settings, family)] * layers
    moe = MixtureOfExperts.read(settings, family, mixture)
    return [moe if mixture.sparse(settings, layer) else DenseMLP.read(settings, family) for layer in range(layers)]


def _refuse_extensions(settings: Settings, family: Family) -> None:
    if quantization := settings.get("quantization_config", dict) or settings.get("quantization", dict):
        method = quantization.get("quant_method", "mlx")
        raise unsupported(settings.path, f"the quantisation {method!r:.60}", "plain weights, or GGUF")
    for setting, (what, alternative) in family.refuses.items():
        if settings.get(setting, int):
            raise unsupported(settings.path, what, alternative)
