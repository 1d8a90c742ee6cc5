"""A decoder's layers. Each is a mixer, which lets tokens see one another, and then a feed-forward network."""

from runtime_core.models.layers.attention import AttentionMixer
from runtime_core.models.layers.builder import NodeBuilder
from runtime_core.models.layers.layer import FeedForward, Layer, Mixer
from runtime_core.models.layers.mlp import DenseMLP
from runtime_core.models.layers.moe import MixtureOfExperts

__all__ = ["AttentionMixer", "DenseMLP", "FeedForward", "Layer", "Mixer", "MixtureOfExperts", "NodeBuilder"]
