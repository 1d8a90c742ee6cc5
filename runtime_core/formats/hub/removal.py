"""Removes models from the hub's local cache. A blob goes only when no file that stays is linked to it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo

from runtime_core.errors import ModelError
from runtime_core.formats.gguf_parts import gguf_models, mmproj_files, models_matching
from runtime_core.formats.hub import cache
from runtime_core.formats.hub.adapter import peft_files
from runtime_core.formats.hub.contents import files_of, models_in, scan
from runtime_core.formats.hub_id import HubId


class Removal:
    """A plan to remove what these ids name. Making it changes nothing, and raises if any is not in the cache."""

    def __init__(self, names: Sequence[HubId]) -> None:
        contents = scan()
        repos = {repo.repo_id: repo for repo in contents.repos if repo.repo_type == "model"}
        chosen: dict[str, set[Path]] = {}
        for name in names:
            chosen.setdefault(name.repository, set()).update(_named_files(name, repos.get(name.repository)))
        self.names: list[str] = []
        paths: set[Path] = set()
        folders: set[Path] = set()  # of the repositories in which nothing is left
        for repository, files in chosen.items():
            repo = repos.get(repository)
            paths |= files | _unused_mmprojs(repo, files) if repo else files
            if not repo or paths >= _all_files(repo):
                folders.add(cache.folder_of(repository))
            # Another model may keep the mmproj, so it is a model's own path that counts.
            models = [x.name for x in models_in(repo) if x.path in paths or paths >= set(x.files)] if repo else []
            self.names += sorted(models) or [str(name) for name in names if name.repository == repository]
        linked = [file for repo in repos.values() for revision in repo.revisions for file in revision.files]
        plan = contents.delete_files(*(file for file in linked if file.file_path in paths))
        partials = paths - plan.files
        unlinked = partials.union(*(folder.glob("blobs/*") for folder in folders)) - {x.blob_path for x in linked}
        self.nbytes = plan.expected_freed_size + sum(path.lstat().st_size for path in unlinked)
        blobs = frozenset(blob for blob in plan.blobs if folders.isdisjoint(blob.parents))
        self._plan = replace(plan, files=plan.files | partials, blobs=blobs, repos=frozenset(folders))

    def execute(self) -> None:
        remedy = "check its permissions, and that no program has it open"
        try:
            self._plan.execute()
        except OSError as error:
            raise ModelError(f"cannot remove {error.filename}: {error.strerror}", remedy=remedy) from error
        for path in filter(os.path.lexists, self._plan.repos | self._plan.blobs):  # the hub's client only logs these
            raise ModelError(f"cannot remove {path}", remedy=remedy)


def _named_files(name: HubId, repo: CachedRepoInfo | None) -> set[Path]:
    if not (name.tag or name.revision) and cache.folder_of(name.repository).is_dir():
        return _all_files(repo) if repo else set()  # a damaged repository is missing from the scan
    snapshots = cache.snapshots(name)
    files = (
        [item for x in repo.revisions if x.snapshot_path in snapshots for item in files_of(x).items()] if repo else []
    )
    if name.tag:
        files += [(file, path) for path, file in cache.partial_files(name.repository).items() if not name.revision]
        wanted = _tagged(name, name.tag, {file for file, _ in files})
        files = [(file, path) for file, path in files if file in wanted]
    if not (repo and files):
        others = ", ".join(sorted(model.name for model in models_in(repo))) if repo else ""
        raise ModelError(
            f"{name} is not downloaded", remedy=f"name one of {others}" if others else "see `runtime-core list`"
        )
    return {path for _, path in files}


def _tagged(name: HubId, tag: str, files: set[str]) -> list[str]:
    found = models_matching(files, tag)
    if len({Path(model).name for parts in found for model in gguf_models(parts, with_heads=True)}) > 1:
        choices = ", ".join(str(name._replace(tag=parts[0])) for parts in found)
        raise ModelError(f"{name} may mean {len(found)} models", remedy=f"name one: {choices}")
    return peft_files(files, tag) or [part for parts in found for part in parts]


def _all_files(repo: CachedRepoInfo) -> set[Path]:
    return {file.file_path for revision in repo.revisions for file in revision.files} | {
        *cache.partial_files(repo.repo_id)
    }


def _unused_mmprojs(repo: CachedRepoInfo, going: set[Path]) -> set[Path]:
    """An mmproj came with the repository's first GGUF model, and goes with its last."""
    partials = cache.partial_files(repo.repo_id)
    names = {path: partials.get(path, path.name) for path in _all_files(repo)}
    models = {path for path, name in names.items() if gguf_models([name])}
    return {path for path, name in names.items() if mmproj_files([name])} if models and models <= going else set()
