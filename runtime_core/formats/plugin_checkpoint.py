"""A folder with transformers' JSON files, and weights in a format that only a plugin reads."""

from collections.abc import Iterable
from pathlib import Path

from runtime_core.backend import ModelInfo
from runtime_core.backend.discovery import load_plugins
from runtime_core.errors import Error, ModelError
from runtime_core.formats.folder_checkpoint import FolderCheckpoint
from runtime_core.graph import Weight


class PluginCheckpoint(FolderCheckpoint):
    """A model that a plugin's `read_model` hook has described. The tokenizer is read from the folder as usual."""

    def __init__(self, folder: Path, info: ModelInfo) -> None:
        super().__init__(folder)
        self.info = info
        self.format = info.format
        self.settings = self.settings.with_values(info.settings)

    def _stored_tensors(self) -> Iterable[Weight]:
        return self.info.read_tensors().values()


def ask_plugins(folder: Path) -> PluginCheckpoint | None:
    """Open the folder through the first plugin that recognises it, or return None if none does."""
    for plugin in load_plugins():
        try:
            info = plugin.hooks and plugin.hooks.read_model(path=folder)
        except Error:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.200}"
            raise ModelError(
                f"{plugin.name} failed to read {folder} ({cause})", remedy="export the model again"
            ) from error
        if info:
            return PluginCheckpoint(folder, info)
    return None
