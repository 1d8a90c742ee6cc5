"""Opens a GGUF file, a model's folder or a Hugging Face hub id as a `Checkpoint`."""

from runtime_core.formats.checkpoint import Checkpoint, GGUFVocabulary, JSONVocabulary, Settings
from runtime_core.formats.locate import ModelSource, open_checkpoint
from runtime_core.formats.plugin_checkpoint import PluginCheckpoint

__all__ = [
    "Checkpoint",
    "GGUFVocabulary",
    "JSONVocabulary",
    "ModelSource",
    "PluginCheckpoint",
    "Settings",
    "open_checkpoint",
]
