"""The calls to the hub. Each failure becomes a `ModelError` with a remedy."""

import contextlib
import glob
import logging
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import RepoFile
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from runtime_core.errors import Error, ModelError
from runtime_core.formats.hub import resumable
from runtime_core.formats.hub.bars import NoBar
from runtime_core.formats.hub_id import HubId

log = logging.getLogger(__name__)


def cached(name: HubId, files: list[str]) -> Path | None:
    """Return the repository's folder in the local cache, or None. The folder may lack any of the files."""
    with explained(name):
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    name.repository, revision=name.revision, allow_patterns=files, local_files_only=True
                )
            )
        except LocalEntryNotFoundError:
            return None


def cached_listing(name: HubId) -> list[str] | None:
    """All the repository's files as of the last download, if the cache has recorded them."""
    with explained(name), contextlib.suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name.repository, revision=name.revision)]
    return None


def download(name: HubId, files: list[str]) -> Path:
    """Download those of the files that the repository has, and return its folder in the local cache."""
    log.info("fetching %s from %s", ", ".join(files), name.repository)
    has_weights = any(file.lower().endswith((".gguf", ".safetensors")) for file in files)
    with explained(name):
        weights = [file for file in _listing(name) if file.path in files] if has_weights else []
        own = list(filter(resumable.can_fetch, weights))
        resumable.fetch(name, own)
        return Path(  # the hub's client fetches the rest
            huggingface_hub.snapshot_download(
                name.repository,
                revision=name.revision,
                allow_patterns=list(map(glob.escape, files)),
                tqdm_class=NoBar if own == weights else None,
            )
        )


def at_latest_commit(name: HubId) -> HubId:
    with explained(name):
        return name._replace(revision=huggingface_hub.model_info(name.repository, revision=name.revision).sha)


def file_sizes(name: HubId) -> dict[str, int]:
    with explained(name):
        return {file.path: file.size for file in _listing(name)}


def _listing(name: HubId) -> list[RepoFile]:
    entries = huggingface_hub.list_repo_tree(name.repository, revision=name.revision, recursive=True)
    return [entry for entry in entries if isinstance(entry, RepoFile)]


def read_range(name: HubId, file: str, start: int, stop: int) -> bytes:
    """Fetch a file's bytes from `start` to `stop`, even from a mirror that ignores ranges and sends the whole file."""
    url = huggingface_hub.hf_hub_url(name.repository, file, revision=name.revision)
    headers = {"Range": f"bytes={start}-{stop - 1}"}
    with explained(name):
        session = huggingface_hub.get_session()
        content = bytearray()
        with session.stream(
            "GET", url, headers=build_hf_headers() | headers, follow_redirects=True, timeout=30
        ) as reply:
            huggingface_hub.hf_raise_for_status(reply)
            skipped = 0 if reply.status_code == 206 else start
            for piece in reply.iter_bytes():
                content += piece
                if len(content) >= skipped + stop - start:
                    break
        return bytes(content[skipped : skipped + stop - start])


@contextlib.contextmanager
def explained(name: HubId) -> Iterator[None]:
    """Turn any exception from the hub's client into a `ModelError`."""
    repository = name.repository
    try:
        yield
    except Error:
        raise
    except RevisionNotFoundError as error:
        raise ModelError(f"{repository} has no revision {name.revision}", remedy="check the address") from error
    except GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated", remedy="accept its terms on the hub, then run `hf auth login`"
        ) from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"{repository} is neither a local path nor a model on the hub",
            remedy="check the name, or run `hf auth login`",
        ) from error
    except Exception as error:  # the client passes on the errors of its transport and of the disk, of many classes
        cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        raise ModelError(
            f"{repository} is not a local path, and fetching it from the hub failed ({cause:.200})",
            remedy="check the name, the connection and the free disk space, and try again",
        ) from error
