"""Downloads, lists and removes models."""

import contextlib
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.formats import Checkpoint, other_tools
from runtime_core.formats.hub import cache
from runtime_core.formats.hub.contents import cached_models
from runtime_core.formats.hub.pull import pull
from runtime_core.formats.hub.removal import Removal
from runtime_core.formats.hub_id import HubId, hub_id_in
from runtime_core.formats.locate import as_path
from runtime_core.formats.stored_model import StoredModel
from runtime_core.reports.model import inspect_checkpoint


def pull_model(model: str) -> dict[str, Any]:
    """Download or update a model or an adapter from the hub, and return its entry of `list_models`."""
    path = pull(_to_pull(model), _refuse_unsupported)
    for stored in cached_models():
        if path in (stored.path, *stored.files):
            return _entry(stored, stored.name)
    raise ModelError(
        f"{model} is downloaded, but its folder in the cache is damaged", remedy="remove it and pull it again"
    )


def list_models() -> dict[str, Any]:
    """The models in the hub's cache, and those of Ollama, LM Studio and llama.cpp. Ready for JSON."""
    own = sorted(cached_models(), key=lambda model: model.name.lower())
    others = other_tools.all_models()
    listed = [model for model in others if not model.path.absolute().is_relative_to(cache.root())]
    return {
        "folder": str(cache.root()),
        "bytes": _nbytes(file for model in (*own, *listed) for file in model.files),
        "models": [
            *(_entry(model, model.name) for model in own),
            *(_entry(model, other_tools.shortest_name(model, others)) for model in listed),
        ],
    }


def remove_models(*models: str, dry_run: bool = False) -> dict[str, Any]:
    """Remove models from the hub's cache, and return their names and the bytes that this frees. Ready for JSON.

    A name with a tag removes that model, and one without removes its whole repository. If any name is refused,
    nothing is removed. `dry_run` only reports.
    """
    removal = Removal([_to_remove(model) for model in models])
    if not dry_run:
        removal.execute()
    return {"models": removal.names, "bytes": removal.nbytes, "dry_run": dry_run}


def _to_pull(model: str) -> HubId:
    if hub_id := _hub_id_in(model):
        return hub_id
    if other := other_tools.find_model(str(model)):
        raise ModelError(f"{model} is already here, and belongs to {other.tool}", remedy="run it by that name")
    raise ModelError(
        f"{model} is no hub id, and no other registry is used",
        remedy="give owner/name, or the model's address on huggingface.co; a model from `ollama pull` runs here too",
    )


def _to_remove(model: str) -> HubId:
    if hub_id := _hub_id_in(model):
        copies = [] if cache.folder_of(hub_id.repository).exists() else other_tools.copies_of(hub_id.repository)
        if not copies:
            return hub_id
        raise ModelError(f"{model} belongs to {copies[0].tool}", remedy="remove it with that tool")
    if other := other_tools.find_model(str(model)):
        raise ModelError(f"{model} belongs to {other.tool}", remedy=f"to remove it, {other.how_to_remove}")
    raise ModelError(f"{model} is not downloaded", remedy="see `runtime-core list`")


def _hub_id_in(model: str) -> HubId | None:
    if os.path.lexists(as_path(model)):
        raise ModelError(f"{model} is a path on this machine", remedy="give a hub id, as owner/name")
    hub_id = hub_id_in(model)
    owner, slash, _ = str(model).partition("/")
    if not hub_id and slash and owner[:1].isalnum() and os.path.lexists(owner):
        raise ModelError(
            f"{model} is taken for a path, since {owner} is in this folder", remedy="run this in another folder"
        )
    return hub_id


def _refuse_unsupported(checkpoint: Checkpoint) -> None:
    if problem := inspect_checkpoint(checkpoint)["problem"]:
        raise UnsupportedError(problem, remedy="`hf download` fetches it regardless")


def _entry(model: StoredModel, name: str) -> dict[str, Any]:
    changed = max((status.st_mtime for status in _statuses(model.files)), default=None)
    return {
        "name": name,
        "source": model.source,
        "format": model.format,
        "bytes": _nbytes(model.files),
        "modified": datetime.fromtimestamp(changed).astimezone().isoformat(timespec="seconds") if changed else None,
        "path": str(model.path),
        "problem": model.problem,
    }


def _nbytes(files: Iterable[Path]) -> int:
    return sum(status.st_size for status in _statuses(files))


def _statuses(files: Iterable[Path]) -> list[os.stat_result]:
    """A blob that several files are linked to counts once."""
    statuses = []
    for path in set(map(os.path.realpath, files)):
        with contextlib.suppress(OSError):
            statuses.append(os.stat(path))
    return statuses
