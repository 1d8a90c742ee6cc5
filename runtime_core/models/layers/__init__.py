"""A decoder's layers. Each is a mixer, which lets tokens see one another, and then a feed-forward network."""

from runtime_core.models.layers.attention import AttentionMixer
from runtime_core.models.layers.builder import NodeBuilder
from runtime_core.models.layers.delta_net import DeltaNetMixer
from runtime_core.models.layers.latent_attention import LatentAttentionMixer
from runtime_core.models.layers.layer import FeedForward, Layer, Mixer
from runtime_core.models.layers.mamba import MambaMixer
from runtime_core.models.layers.mlp import DenseMLP
from runtime_core.models.layers.moe import MixtureOfExperts, MLPBesideExperts
from runtime_core.models.layers.short_conv import ShortConvMixer

__all__ = [
    "AttentionMixer",
    "DeltaNetMixer",
    "DenseMLP",
    "FeedForward",
    "LatentAttentionMixer",
    "Layer",
    "MLPBesideExperts",
    "MambaMixer",
    "Mixer",
    "MixtureOfExperts",
    "NodeBuilder",
    "ShortConvMixer",
]
