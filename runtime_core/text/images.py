"""Takes the images out of a conversation, and leaves marks in its text, so that the rest of chat sees only text."""

import base64
import os
import re
import secrets
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from runtime_core.errors import PromptError

MOST_IMAGE_BYTES = 2**28
_NONCE = secrets.token_hex(8)  # so that no user's text is taken for a mark
IMAGE_MARK = re.compile(rf"qz{_NONCE}i(\d+)zq")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_EXAMPLE = "{'type': 'image_url', 'image_url': {'url': 'data:image/png;base64,...'}}"


def take_images(conversation: Any) -> tuple[Any, list[Any]]:
    """Return the conversation with marks in place of its images, and each image as a file's bytes or a PIL image.

    Whatever is no conversation is left for `check_messages` to refuse.
    """
    if not isinstance(conversation, list | tuple):
        return conversation, []
    images: list[Any] = []

    def marked(part: Mapping[str, Any]) -> str:
        image = _source(part, what := f"image {len(images) + 1}")
        if isinstance(image, bytes) and len(image) > MOST_IMAGE_BYTES:
            raise PromptError(f"{what} has over {MOST_IMAGE_BYTES:,} bytes", remedy="scale it down")
        images.append(image)
        return f"qz{_NONCE}i{len(images) - 1}zq"

    def plain(message: Any) -> Any:
        match message:
            case {"images": given} if given:  # Ollama's form, which a template would pass over
                raise PromptError("a message has the field images", remedy=f"put each in its content, as {_EXAMPLE}")
            case {"content": list(parts)} if any(map(_is_image, parts)) and all(map(_is_image_or_text, parts)):
                runs = groupby(parts, _is_image)
                texts = (
                    "".join(map(marked, run)) if image else "\n".join(x["text"] for x in run) for image, run in runs
                )
                return {**message, "content": "".join(texts)}
        return message

    return list(map(plain, conversation)), images


def as_parts(text: str) -> list[dict[str, str]]:
    """A text with marks, as the parts that a multimodal template takes. Each image is followed by its mark."""
    parts = []
    start = 0
    for mark in IMAGE_MARK.finditer(text):
        parts += [
            {"type": "text", "text": text[start : mark.start()]},
            {"type": "image"},
            {"type": "text", "text": mark[0]},
        ]
        start = mark.end()
    last = {"type": "text", "text": text[start:]}
    return [part for part in (*parts, last) if part.get("text") != ""] or [last]  # some templates need a first part


def is_text(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _is_image_or_text(part: object) -> bool:
    return _is_image(part) or is_text(part)


def _source(part: Mapping[str, Any], what: str) -> Any:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _decoded(url, what)
        case {"type": "image", "image": source} | {"type": "image", "url": source} | {"type": "image", "path": source}:
            if isinstance(source, str) and source.startswith(("data:", "http://", "https://")):
                return _decoded(source, what)
            if isinstance(source, str | os.PathLike):
                return _read(source, what)
            if isinstance(source, bytes) or hasattr(source, "getexif"):
                return source
    remedy = f"give {{'type': 'image', 'image': X}} with a path, a file's bytes or a PIL image, or {_EXAMPLE}"
    raise PromptError(f"{what} is {part!r:.80}", remedy=remedy)


def _decoded(url: str, what: str) -> bytes:
    if not (start := _DATA_URL.match(url)):
        remedy = "send the picture itself, as data:image/png;base64,..."
        raise PromptError(f"{what} is at {url!r:.60}, and no address is ever fetched", remedy=remedy)
    try:
        return base64.b64decode(url[start.end() :] + "==", altchars="-_")  # some clients leave the padding out
    except ValueError as error:
        raise PromptError(f"{what} is not valid base64", remedy="encode it again") from error


def _read(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(MOST_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PromptError(f"{what} cannot be read ({error!s:.200})", remedy="check its path") from error
