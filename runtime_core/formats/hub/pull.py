"""Downloads all that a model or an adapter needs in order to run without the hub."""

from collections.abc import Callable
from pathlib import Path

from runtime_core.formats.checkpoint import Checkpoint
from runtime_core.formats.gguf_parts import gguf_models
from runtime_core.formats.hub import cache, client, has_only_gguf
from runtime_core.formats.hub.adapter import peft_files
from runtime_core.formats.hub.folder import HubFolder, has_safetensors
from runtime_core.formats.hub.gguf import RemoteFiles, RemoteGGUF, choose_parts, downloaded_default
from runtime_core.formats.hub_id import HubId
from runtime_core.formats.other_tools import mention_copies
from runtime_core.formats.tower_files import open_tower


def pull(name: HubId, check: Callable[[Checkpoint], None]) -> Path:
    """Fetch the latest commit, and return the model's file or folder. `check` may refuse it before its weights come."""
    mention_copies(name.repository)
    commit = client.at_latest_commit(name)
    sizes = client.file_sizes(commit)
    if (files := peft_files(sizes, name.tag)) and (name.tag or not has_safetensors(sizes)):
        path = (client.download(commit, files) / files[0]).parent
    elif name.tag or has_only_gguf(sizes):
        files = choose_parts(name._replace(tag=name.tag or _still_offered(name, list(sizes))), sizes)
        path = _pull_gguf(RemoteFiles(commit, sizes), files, check)
    else:
        check(folder := HubFolder(commit, refresh=True))
        path = folder.with_weights().path
    # Only now does the branch move to this commit, so an update that breaks off leaves the old model in use.
    with client.explained(name):
        cache.move_branch(name, str(commit.revision))
    return path


def _still_offered(name: HubId, files: list[str]) -> str | None:
    downloaded = downloaded_default(name)
    return downloaded if downloaded in gguf_models(files) else None


def _pull_gguf(files: RemoteFiles, parts: list[str], check: Callable[[Checkpoint], None]) -> Path:
    metadata, _ = files.read(Path(files.name.repository, parts[0]))
    if metadata.get("general.type") == "adapter":
        return client.download(files.name, parts) / parts[0]
    check(model := RemoteGGUF(files, parts))
    path = model.with_weights().path
    open_tower(model)  # which fetches the mmproj, if the model's family can use one
    return path
