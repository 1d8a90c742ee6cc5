"""Finds the models and adapters in the hub's local cache."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from huggingface_hub import CachedRepoInfo, CachedRevisionInfo, HFCacheInfo, scan_cache_dir

from runtime_core.errors import Error, ModelError
from runtime_core.formats.adapter_files import ADAPTER_WEIGHTS
from runtime_core.formats.folder_checkpoint import FolderCheckpoint
from runtime_core.formats.gguf_parts import gguf_models, has_all_parts, mmproj_files, tag_of
from runtime_core.formats.hub import cache
from runtime_core.formats.hub.adapter import peft_files
from runtime_core.formats.hub.folder import has_safetensors
from runtime_core.formats.hub_id import HubId
from runtime_core.formats.stored_model import INCOMPLETE, StoredModel

log = logging.getLogger(__name__)


def scan() -> HFCacheInfo:
    if not cache.root().exists():
        return HFCacheInfo(size_on_disk=0, repos=frozenset(), incomplete_files=frozenset(), warnings=[])
    try:
        return scan_cache_dir(cache.root())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the hub's cache: {error}", remedy="check HF_HOME and its permissions") from error


def cached_models() -> list[StoredModel]:
    contents = scan()
    for problem in contents.warnings:
        if "models--" in str(problem):
            log.warning("a folder of the hub's cache is passed over: %s", problem)
    return [model for repo in contents.repos if repo.repo_type == "model" for model in models_in(repo)]


def models_in(repo: CachedRepoInfo) -> list[StoredModel]:
    """A repository's models. One that lies in several commits of a branch is given once, with all their files."""
    revisions = sorted(repo.revisions, key=lambda revision: ("main" not in revision.refs, revision.commit_hash))
    partials = cache.partial_files(repo.repo_id)
    names = [*(name for revision in revisions for name in files_of(revision)), *partials.values()]
    models: dict[str, StoredModel] = {}
    for model in (
        *(model for revision in revisions for model in _in_revision(repo, revision, names)),
        *(_unfinished(repo, path, name, names) for path, name in partials.items()),
    ):
        if known := models.get(model.name):
            model = replace(model if known.problem and not model.problem else known, files=[*known.files, *model.files])
        models[model.name] = model
    return list(models.values())


def files_of(revision: CachedRevisionInfo) -> dict[str, Path]:
    return {file.file_path.relative_to(revision.snapshot_path).as_posix(): file.file_path for file in revision.files}


def _in_revision(repo: CachedRepoInfo, revision: CachedRevisionInfo, names: list[str]) -> Iterator[StoredModel]:
    folder, paths = revision.snapshot_path, files_of(revision)
    main = cache.snapshots(HubId(repo.repo_id))
    branch = None if folder in main else min(revision.refs, default=revision.commit_hash)

    def stored(name: HubId, format: str, path: Path, files: list[str], *, is_whole: bool = True) -> StoredModel:
        own = [paths[file] for file in files]
        problem = None if is_whole else INCOMPLETE
        return StoredModel(name=str(name), source="hub", format=format, path=path, files=own, problem=problem)

    for model, parts in gguf_models(paths, with_heads=True).items():
        name = HubId(repo.repo_id, tag_of(model, set(names)), branch)
        yield stored(name, "gguf", paths[parts[0]], parts + mmproj_files(paths), is_whole=has_all_parts(parts))
    for weights in (PurePosixPath(file) for file in paths if PurePosixPath(file).name == ADAPTER_WEIGHTS):
        subfolder = "/".join(weights.parent.parts) or None
        if (files := peft_files(paths, subfolder)) and (subfolder or not has_safetensors(paths)):
            yield stored(HubId(repo.repo_id, subfolder, branch), "peft", folder / weights.parent, files)
    if has_safetensors(paths) and any(file.endswith(".safetensors") for file in paths):
        if branch is None and "main" not in revision.refs:  # only GGUF files and adapters run from an earlier commit
            branch = revision.commit_hash
        files = [file for file in paths if not file.endswith(".gguf")]
        yield stored(HubId(repo.repo_id, None, branch), "safetensors", folder, files, is_whole=_has_all_shards(folder))


def _has_all_shards(folder: Path) -> bool:
    try:
        return all((folder / shard).exists() for shard in FolderCheckpoint(folder).shard_names())
    except Error:  # such as another library's config.json, which loading explains
        return True


def _unfinished(repo: CachedRepoInfo, path: Path, file: str, names: list[str]) -> StoredModel:
    model = next(iter(gguf_models([file], with_heads=True)), None)
    return StoredModel(
        name=str(HubId(repo.repo_id, tag_of(model, set(names)) if model else None)),
        source="hub",
        format="gguf" if file.endswith(".gguf") else "safetensors",
        path=path,
        files=[path],
        problem=INCOMPLETE,
    )
