"""Reads a model's files, and turns each failure into a `ModelError` that names the file and a remedy."""

import json
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import damaged
from runtime_core.graph import Weight

_WEB_PAGE = "a web page", "download the file itself, not the page that shows it"
# What a failed download may leave in a model's place: its first bytes, its description, and the remedy.
_FAILED_DOWNLOADS = {
    b"version https://git-lfs": ("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    b"<!doctype html": _WEB_PAGE,
    b"<html": _WEB_PAGE,
}
_MAX_TEXT_BYTES = 2**28


def map_file(path: Path) -> mmap.mmap:
    """Map a file read-only. Raises if it is missing, empty, or the leftover of a failed download."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            problem = "is not a regular file" if path.exists() else "is missing"
            raise ModelError(f"{path} {problem}", remedy="download or convert the whole model again")
        with path.open("rb") as file:
            start = file.read(64)
            if not start:
                raise damaged(path, "it is empty")
            for mark, (description, remedy) in _FAILED_DOWNLOADS.items():
                if start.lstrip().lower().startswith(mark):
                    raise ModelError(f"{path} is {description}", remedy=remedy)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(
            f"cannot read {path}: {error.strerror}", remedy="check the file and its permissions"
        ) from error


def zeros(nbytes: int) -> mmap.mmap:
    """Map zeros that take no memory, to stand in for a file that is not downloaded."""
    if hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, max(1, nbytes), flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    return mmap.mmap(-1, max(1, nbytes))


def read_text(path: Path) -> str:
    with map_file(path) as content:
        if len(content) > _MAX_TEXT_BYTES:
            raise damaged(path, f"it has {len(content):,} bytes, and the limit is {_MAX_TEXT_BYTES:,}")
        try:
            return content[:].decode(json.detect_encoding(content[:4]))  # editors add a BOM, or save UTF-16
        except UnicodeDecodeError as error:
            raise damaged(path, f"byte {error.start} is not valid text") from error


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, read_text(path))


def parse_json(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON is not valid ({error})") from error
    if not isinstance(document, dict):
        raise damaged(path, "its JSON is not an object")
    return document


def check_layout(path: Path, data: mmap.mmap, tensors: Iterable[Weight], *, start: int, alignment: int = 1) -> None:
    """Raise unless the tensors fill the file from `start` on, with no overlap and no gap but for alignment.

    A gap means that a count, an offset or a type in the header is wrong, and so would give wrong weights.
    """
    end = start
    for weight in sorted(tensors, key=lambda weight: (weight.offset, weight.nbytes)):
        name = f"tensor {weight.name!r:.80}"
        if not 0 <= weight.offset - end < alignment:
            raise damaged(path, f"{name} {'overlaps' if weight.offset < end else 'lies apart from'} the one before it")
        end = weight.offset + weight.nbytes
        if end > len(data):
            raise damaged(path, f"it is cut off at {len(data):,} bytes, but {name} ends at {end:,}")
    padded = end + -end % alignment
    if any(data[padded : padded + 4096]):  # more padding is harmless
        raise damaged(path, f"its last {len(data) - end:,} bytes belong to no tensor")
