"""From a checkpoint's settings and tensors to a graph."""

from runtime_core.models.config import DecoderConfig
from runtime_core.models.decoder import build_decoder

__all__ = ["DecoderConfig", "build_decoder"]
