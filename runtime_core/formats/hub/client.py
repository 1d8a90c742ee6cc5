"""The calls to the hub. Each failure becomes a `ModelError` with a remedy."""

import contextlib
import glob
import logging
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from runtime_core.errors import ModelError

log = logging.getLogger(__name__)


def cached(repository: str, files: list[str]) -> Path | None:
    """Return the repository's folder in the local cache, or None. The folder may lack any of the files."""
    with explained(repository):
        try:
            return Path(huggingface_hub.snapshot_download(repository, allow_patterns=files, local_files_only=True))
        except LocalEntryNotFoundError:
            return None


def download(repository: str, files: list[str], revision: str | None = None) -> Path:
    """Download those of the files that the repository has, and return its folder in the local cache."""
    log.info("fetching %s from %s", ", ".join(files), repository)
    with explained(repository):
        patterns = list(map(glob.escape, files))
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns, revision=revision))


def file_sizes(repository: str) -> dict[str, int]:
    with explained(repository):
        entries = huggingface_hub.list_repo_tree(repository, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, huggingface_hub.RepoFile)}


def read_range(repository: str, file: str, start: int, stop: int) -> bytes:
    """Fetch a file's bytes from `start` to `stop`, even from a mirror that ignores ranges and sends the whole file."""
    url = huggingface_hub.hf_hub_url(repository, file)
    headers = {"Range": f"bytes={start}-{stop - 1}"}
    with explained(repository):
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
def explained(repository: str) -> Iterator[None]:
    """Turn any exception from the hub's client into a `ModelError`."""
    try:
        yield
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
            remedy="check the name, the connection and the free disk space",
        ) from error
