"""A GGUF model may be split over several files, and a folder or a repository may hold several models."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Settings, damaged
from runtime_core.formats.gguf_file import GGUF
from runtime_core.graph import Weight

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|^\._|^(?!.*q\d).*imatrix", re.IGNORECASE)


def gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, by its name without the part's number. Vision projectors and imatrices are no models."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not _NO_MODEL.search(Path(name).name):
            models.setdefault(_PART.sub("", name), []).append(name)
    return {name: [name] if name in files else files for name, files in models.items()}  # some are there both ways


def read_parts(path: Path, read: Callable[[Path], GGUF]) -> GGUF:
    """One file, or every part of the split model that it belongs to."""
    given = read(path)
    count = Settings(path, given[0]).get("split.count", int) or 1
    if count <= 1:
        return given
    named = _PART.search(path.name)
    if not named or int(named[1]) != count:
        raise ModelError(
            f"{path} is one of {count} parts", remedy=f"keep them together, named NAME-00001-of-{count:05}.gguf"
        )
    metadata = given[0]
    tensors: dict[str, Weight] = {}
    for number in range(count):
        part = path.with_name(_PART.sub(f"-{number + 1:05}-of-{count:05}", path.name))
        own_metadata, own_tensors = given if part == path else read(part)
        metadata = metadata if number else own_metadata
        same = all(own_metadata.get(key) == given[0].get(key) for key in ("split.count", "split.tensors.count"))
        if not same or own_metadata.get("split.no") != number or own_tensors.keys() & tensors.keys():
            raise ModelError(f"{part} is not part {number + 1} of this model", remedy="download all its parts again")
        tensors |= own_tensors
    if (stated := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise damaged(path, f"its parts have {len(tensors)} tensors, and should have {stated!r:.20}")
    return metadata, tensors
