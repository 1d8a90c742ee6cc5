"""Reads a hub id, or an address on the hub as it is pasted from a browser. Nothing here uses the network."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote

from runtime_core.errors import ModelError

_REPOSITORY = r"(?P<repository>[A-Za-z0-9][\w.-]*/\w[\w.-]*)"
_TAG = r":(?P<tag>\w[\w./+-]*)"
_HUB_ID = re.compile(rf"{_REPOSITORY}(?:{_TAG})?", re.ASCII)
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_PAGE = r"/(?P<view>tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+)(?:/(?P<file>[^?#]*))?"
_ADDRESS = re.compile(rf"{_REPOSITORY}(?:{_TAG}|{_PAGE}|/)?(?:\?(?P<query>[^#]*))?(?:#.*)?", re.ASCII)
_FILE_SUFFIXES = {".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".json", ".xml", ".onnx"}


class HubId(NamedTuple):
    repository: str
    tag: str | None = None  # a GGUF file's type or name, or an adapter's subfolder
    revision: str | None = None  # None for the main branch

    def __str__(self) -> str:
        """A name that `hub_id_in` reads as this one."""
        plain = f"{self.repository}:{self.tag}" if self.tag else self.repository
        if self.revision is None and _HUB_ID.fullmatch(plain):
            return plain
        page = f"hf.co/{self.repository}/tree/{quote(self.revision or 'main', safe='')}"
        return f"{page}/{quote(self.tag)}" if self.tag else page


def hub_id_in(name: str | os.PathLike[str]) -> HubId | None:
    """The hub id in a name that is no existing path.

    A name that could be a path has none, so that a mistyped local name never leaves the machine.
    """
    if not isinstance(name, str):
        return None
    is_url = re.match(r"[A-Za-z][\w+.-]+://", name)
    if not is_url and os.path.lexists(name.partition("/")[0]):
        return None
    if plain := _HUB_ID.fullmatch(name):
        looks_like_a_file = Path(plain["repository"]).suffix.lower() in _FILE_SUFFIXES
        return None if looks_like_a_file else HubId(plain["repository"], plain["tag"])
    if host := _HOST.match(name):
        return _read_address(name, host.end())
    if is_url:  # it is not quoted, since it may hold a password
        raise ModelError(
            "only addresses on huggingface.co are fetched, and this is on another host",
            remedy="download the file yourself, and give its path",
        )
    return None


def _read_address(address: str, start: int) -> HubId:
    refusal = ModelError(
        f"{address:.200} is not a model's address", remedy="give that of its page, or of one of its files"
    )
    found = _ADDRESS.fullmatch(address, start)
    if not found or found["repository"].startswith(("datasets/", "spaces/", "collections/")):
        raise refusal
    revision = unquote(found["revision"] or "main")
    shown = parse_qs(found["query"] or "").get("show_file_info", [""])[0]  # the file that a model's page has open
    file = PurePosixPath(unquote(found["file"] or "") or shown)
    for part in (PurePosixPath(revision), file):
        if part.is_absolute() or ".." in part.parts or "\\" in str(part) or not str(part).isprintable():
            raise refusal
    if file.suffix.lower() != ".gguf" and (shown or found["view"] != "tree"):
        file = file.parent  # any other file stands for the model in its folder
    tag = found["tag"] or (str(file) if file.parts else None)
    return HubId(found["repository"], tag, None if revision == "main" else revision)
