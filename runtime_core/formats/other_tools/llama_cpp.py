"""llama.cpp's own cache. Its newer releases use the hub's cache, unless LLAMA_CACHE gives them another folder."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime_core.formats.other_tools.tool_model import ToolModel, files_at, ggufs_of

_OWNER: dict[str, Any] = {"source": "llama.cpp", "tool": "llama.cpp", "how_to_remove": "delete its files yourself"}


def models() -> Iterator[ToolModel]:
    folder = _folder()
    yield from _in_the_hubs_layout(folder)
    # Older releases saved OWNER_NAME_FILE, beside a manifest whose name tells where OWNER_NAME ends.
    files = files_at(folder, 1)
    manifests = filter(None, (re.fullmatch(r"manifest=([^=]+)=([^=]+)=.*\.json", name) for name in files))
    for repository in sorted({f"{found[1]}/{found[2]}" for found in manifests}, key=len, reverse=True):
        prefix = f"{repository.replace('/', '_')}_"
        own = {name.removeprefix(prefix): files.pop(name) for name in list(files) if name.startswith(prefix)}
        yield from ggufs_of(repository, own, **_OWNER)
    yield from ggufs_of("", files, **_OWNER)


def _in_the_hubs_layout(folder: Path) -> Iterator[ToolModel]:
    snapshots = folder.glob("models--*--*/snapshots/*") if os.access(folder, os.R_OK) else ()
    for snapshot in sorted(filter(os.path.isdir, snapshots), key=os.path.getmtime, reverse=True):
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        yield from ggufs_of(repository, files_at(snapshot, 1, 2), **_OWNER)


def _folder() -> Path:
    if given := os.environ.get("LLAMA_CACHE"):
        return Path(given)
    caches = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": os.path.expanduser("~/Library/Caches")}
    return Path(
        caches.get(sys.platform, os.environ.get("XDG_CACHE_HOME")) or os.path.expanduser("~/.cache"), "llama.cpp"
    )
