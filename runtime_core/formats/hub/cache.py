"""Where things lie in the hub's local cache, whose layout the hub documents."""

import os
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name

from runtime_core.errors import ModelError
from runtime_core.formats.hub_id import HubId


def root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def folder_of(repository: str) -> Path:
    try:
        return root() / repo_folder_name(repo_id=repository, repo_type="model")
    except HFValidationError as error:
        raise ModelError(f"{repository} is neither a local path nor a legal hub id", remedy="check the name") from error


def snapshots(name: HubId) -> list[Path]:
    """The folders that may hold a named file. For the main branch, its earlier commits follow the latest."""
    folder = folder_of(name.repository)
    refs = {ref: (folder / "refs" / ref).read_text().strip() for ref in files_in(folder / "refs") if ref[0] != "."}
    commits = [refs.get(name.revision or "main", name.revision)]
    if name.revision is None and "main" in refs:
        commits += sorted({path.name for path in folder.glob("snapshots/*")} - set(refs.values()))
    return [path for commit in commits if commit and (path := folder / "snapshots" / commit).is_dir()]


def move_branch(name: HubId, commit: str) -> None:
    """The ref is replaced whole, since a full disk would otherwise leave it empty, and the model out of reach."""
    if name.revision != commit:
        folder = folder_of(name.repository)
        ref = folder / "refs" / (name.revision or "main")
        ref.parent.mkdir(parents=True, exist_ok=True)
        unfinished = folder / f"ref.{os.urandom(4).hex()}"
        try:
            unfinished.write_text(commit)
            unfinished.replace(ref)
        finally:
            unfinished.unlink(missing_ok=True)


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def partial_path(repository: str, file: str, sha256: str) -> Path:
    """Where a file lies while it is downloaded. `hf cache` knows the suffix, and `partial_files` reads the name."""
    return folder_of(repository) / "blobs" / f"{sha256}.{Path(file).name[-160:]}.incomplete"


def partial_files(repository: str) -> dict[Path, str]:
    """The unfinished downloads, each with its file's name. Those of the hub's own client have a meaningless one."""
    paths = folder_of(repository).glob("blobs/*.incomplete")
    return {path: path.stem.partition(".")[2] for path in paths}
