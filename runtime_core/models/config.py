"""The shape of a decoder, read from a checkpoint and checked."""

from dataclasses import dataclass

from runtime_core.errors import UnsupportedError
from runtime_core.formats import Checkpoint

ARCHITECTURES = ("llama",)


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    layers: int
    width: int
    feed_forward_width: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    context: int  # the length that it was trained for

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "DecoderConfig":
        settings = checkpoint.settings
        if checkpoint.architecture not in ARCHITECTURES:
            raise unsupported(checkpoint, f"the architecture {checkpoint.architecture!r:.60}", ", ".join(ARCHITECTURES))
        if (activation := settings.get("hidden_act", str)) not in (None, "silu", "swish"):
            raise unsupported(checkpoint, f"the activation {activation!r:.60}", "silu")
        if quantization := settings.get("quantization_config", dict):
            method = quantization.get("quant_method")
            raise unsupported(checkpoint, f"the quantisation {method!r:.60}", "plain weights, or a GGUF file")

        width, heads = settings.positive("hidden_size", int), settings.positive("num_attention_heads", int)
        config = cls(
            layers=settings.positive("num_hidden_layers", int),
            width=width,
            feed_forward_width=settings.positive("intermediate_size", int),
            heads=heads,
            kv_heads=settings.positive("num_key_value_heads", int, heads),
            head_size=settings.positive("head_dim", int, width // heads),
            epsilon=settings.positive("rms_norm_eps", float, 1e-6),
            context=settings.positive("max_position_embeddings", int, 2048),
        )
        if heads % config.kv_heads:
            raise settings.wrong("num_key_value_heads", f"a divisor of the {heads} heads")
        if config.head_size % 2 or not 0 < config.head_size <= 4096:
            raise settings.wrong("head_dim", "an even number up to 4096")
        return config


def unsupported(checkpoint: Checkpoint, what: str, alternatives: str) -> UnsupportedError:
    return UnsupportedError(f"{checkpoint.path} uses {what}, which is not supported; use a model with: {alternatives}")
