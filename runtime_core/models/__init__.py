"""From a checkpoint's settings and tensors to a graph."""

from runtime_core.models.config import DecoderConfig
from runtime_core.models.decoder import build_decoder
from runtime_core.models.model import Model, describe_active_weights, describe_weights, only_a_draft

__all__ = ["DecoderConfig", "Model", "build_decoder", "describe_active_weights", "describe_weights", "only_a_draft"]
