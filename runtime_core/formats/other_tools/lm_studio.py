"""LM Studio's models, which lie as PUBLISHER/MODEL/FILE in one folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime_core.errors import Error
from runtime_core.formats.checkpoint import Settings
from runtime_core.formats.files import read_json, read_text
from runtime_core.formats.other_tools.tool_model import ToolModel, files_at, ggufs_of
from runtime_core.formats.stored_model import tell_once

_OWNER: dict[str, Any] = {"source": "lmstudio", "tool": "LM Studio", "how_to_remove": "delete it there, in My Models"}


def models() -> Iterator[ToolModel]:
    try:
        folder = _folder()
    except Error as error:
        tell_once(f"LM Studio's models are passed over: {error.cause}")
        return
    repositories: dict[str, dict[str, Path]] = {}
    for name, path in files_at(folder, 3, 4).items():
        publisher, model, file = name.split("/", 2)
        repositories.setdefault(f"{publisher}/{model}", {})[file] = path
    for repository, files in repositories.items():
        yield from ggufs_of(repository, files, **_OWNER)
        if "config.json" in files and any(name.endswith(".safetensors") for name in files):
            title = repository.partition("/")[2]
            yield ToolModel(
                name=f"lmstudio:{repository}",
                format="safetensors",
                path=folder / repository,
                files=list(files.values()),
                repository=repository,
                short_name=title,
                spellings=[repository, title],
                abbreviations=[],
                **_OWNER,
            )


def _folder() -> Path:
    """The same on every system: its home is named by a pointer file, and its settings may move the models."""
    user = Path(os.path.expanduser("~"))
    if os.path.exists(pointer := user / ".lmstudio-home-pointer"):
        home = Path(read_text(pointer).strip())
    else:
        home = older if os.path.exists(older := user / ".cache" / "lm-studio") else user / ".lmstudio"
    path = home / "settings.json"
    moved = Settings(path, read_json(path)).get("downloadsFolder", str) if os.path.exists(path) else None
    return Path(moved) if moved else home / "models"
