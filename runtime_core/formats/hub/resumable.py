"""Downloads large files into the hub's cache, so that a later process can go on where this one stopped.

The hub's client resumes only within a call: it gives each download a new temporary file, and deletes that on failure.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
from pathlib import Path

from huggingface_hub import RepoFile, constants, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from runtime_core.errors import ModelError, format_bytes
from runtime_core.formats.hub import cache
from runtime_core.formats.hub.bars import FileBar
from runtime_core.formats.hub_id import HubId

log = logging.getLogger(__name__)


def can_fetch(file: RepoFile) -> bool:
    """Joined pieces need a checksum. The largest files need Xet, as does a user who asks for its speed."""
    has_checksum = bool(file.lfs and re.fullmatch("[0-9a-f]{64}", file.lfs.sha256))
    return has_checksum and file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE and not constants.HF_XET_HIGH_PERFORMANCE


def fetch(name: HubId, files: list[RepoFile]) -> None:
    """Download those of the files that the cache lacks. Each is linked once it is whole, so that `rm` finds it."""
    folder = cache.folder_of(name.repository)
    blobs = {file.path: folder / "blobs" / file.lfs.sha256 for file in files if file.lfs}

    def is_missing(file: RepoFile) -> bool:
        return not blobs[file.path].exists() and not _is_copied(name, file)

    if not (missing := list(filter(is_missing, files))):
        return
    partials = {file.path: cache.partial_path(name.repository, file.path, blobs[file.path].name) for file in missing}
    locks = cache.root() / ".locks" / folder.name
    for needed in (folder / "blobs", folder / "snapshots", locks):
        needed.mkdir(parents=True, exist_ok=True)
    _check_room(name, folder, sum(file.size - _size(partials[file.path]) for file in missing))
    for file in missing:
        blob = blobs[file.path]
        with _locked(locks / f"{blob.name}.lock", file.path):
            if is_missing(file):
                _complete(name, file, partials[file.path], blob)
        if not os.path.islink(hf_hub_download(name.repository, file.path, revision=name.revision)):
            blob.unlink(missing_ok=True)  # where there are no links, it was copied


def _locked(path: Path, file: str) -> contextlib.ExitStack:
    """Take the lock that the hub's client takes too. A wait for it would look like a hang, so the user is told."""
    stack = contextlib.ExitStack()
    try:
        stack.enter_context(WeakFileLock(path, timeout=0.1))
    except TimeoutError:
        log.warning("waiting for another process that is downloading %s", file)
        stack.enter_context(WeakFileLock(path))
    return stack


def _is_copied(name: HubId, file: RepoFile) -> bool:
    """Where there are no links, a snapshot holds the file itself, and there is no blob."""
    copies = [folder / file.path for folder in cache.snapshots(name)[:1]]
    return any(not copy.is_symlink() and _size(copy) == file.size for copy in copies)


def _check_room(name: HubId, folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"{name.repository} needs {format_bytes(needed)} more, and {cache.root()} has {format_bytes(free)} free",
            remedy="make room with `runtime-core rm`, or set HF_HOME to a folder on another disk",
        )


def _complete(name: HubId, file: RepoFile, partial: Path, blob: Path) -> None:
    if _size(partial) < file.size:
        with partial.open("ab") as output:
            http_get(
                hf_hub_url(name.repository, file.path, revision=name.revision),
                output,
                resume_size=output.tell(),
                headers=build_hf_headers(),
                expected_size=file.size,
                displayed_filename="".join(filter(str.isprintable, file.path)),
                tqdm_class=FileBar,
            )
    if _sha256(partial) != blob.name:
        partial.unlink()
        raise ModelError(f"{file.path} of {name.repository} arrived with a wrong checksum", remedy="try again")
    partial.replace(blob)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()
