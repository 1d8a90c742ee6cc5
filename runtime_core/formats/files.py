"""Reading files, with every failure named."""

import json
import mmap
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import damaged

# What a failed download leaves in a model's place.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"<!doctype html": "a web page; download the file itself, not the page that shows it",
    b"<html": "a web page; download the file itself, not the page that shows it",
}


def map_file(path: Path) -> mmap.mmap:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            problem = "is not a regular file" if path.exists() else "is missing"
            raise ModelError(f"{path} {problem}; download or convert the whole model again")
        with path.open("rb") as file:
            start = file.read(64)
            if not start:
                raise damaged(path, "it is empty")
            for mark, description in _IMPOSTORS.items():
                if start.lstrip().lower().startswith(mark):
                    raise ModelError(f"{path} is {description}")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the file and its permissions") from error


def read_text(path: Path) -> str:
    with map_file(path) as content:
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


def check_layout(path: Path, size: int, spans: list[tuple[int, int, str]]) -> None:
    """Each (offset, bytes, name) must lie inside the file, clear of the others."""
    end = 0
    for offset, nbytes, name in sorted(spans):
        if offset < end:
            raise damaged(path, f"tensor {name!r:.80} overlaps another")
        end = offset + nbytes
        if end > size:
            raise damaged(path, f"it is cut off at {size:,} bytes, but tensor {name!r:.80} ends at {end:,}")
