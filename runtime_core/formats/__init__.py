"""GGUF files, safetensors folders and hub ids, each opened as one `Checkpoint`."""

from runtime_core.formats.checkpoint import Checkpoint, GGUFVocabulary, JSONVocabulary, Settings
from runtime_core.formats.locate import ModelSource, open_checkpoint

__all__ = ["Checkpoint", "GGUFVocabulary", "JSONVocabulary", "ModelSource", "Settings", "open_checkpoint"]
