"""Decides what a user's name for a model refers to."""

import os
import re
from pathlib import Path

from runtime_core.errors import ModelError, OptionError
from runtime_core.formats.checkpoint import Checkpoint
from runtime_core.formats.folder_checkpoint import FolderCheckpoint
from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint

ModelSource = str | os.PathLike[str]

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".json", ".xml", ".onnx"}


def open_checkpoint(model: ModelSource, *, headers_only: bool = False) -> Checkpoint:
    """Open a file, a folder or a hub id. With `headers_only`, no weights are downloaded."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise OptionError(f"the model is {model!r:.60}; give a GGUF file, a safetensors folder or a hub id")
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return _open_folder(path)
    if os.path.lexists(path):
        return _open_folder(path.parent) if path.suffix == ".safetensors" else GGUFCheckpoint(path)
    if not _is_hub_id(model):
        raise ModelError(f"{path} does not exist; check the path, or give a hub id as owner/name")
    from runtime_core.formats.hub_checkpoint import HubCheckpoint  # the hub's client is slow to import

    return HubCheckpoint(str(model), headers_only=headers_only)


def _is_hub_id(model: ModelSource) -> bool:
    """Anything that could be meant as a path is one, so that a mistyped local name never leaves the machine."""
    return (
        isinstance(model, str)
        and _HUB_ID.fullmatch(model) is not None
        and Path(model).suffix.lower() not in _FILE_SUFFIXES
        and not os.path.lexists(Path(model).parent)
    )


def _open_folder(folder: Path) -> Checkpoint:
    if os.path.lexists(folder / "config.json"):
        return FolderCheckpoint(folder)
    files = sorted(folder.glob("*.gguf"))
    remedy = f"name a GGUF file in it, such as {files[0]}" if files else "give a GGUF file or a whole model's folder"
    raise ModelError(f"{folder} has no config.json; {remedy}")
