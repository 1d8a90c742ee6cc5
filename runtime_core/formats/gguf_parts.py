"""Finds the files of each GGUF model in a folder or a repository, and joins the parts of a split model."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Settings, damaged
from runtime_core.formats.gguf_file import GGUF
from runtime_core.graph import Weight

_PART_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|^\._|^(?!.*q\d).*imatrix", re.IGNORECASE)


def gguf_models(names: Iterable[str], *, with_heads: bool = False) -> dict[str, list[str]]:
    """Group file names by model, under its name without a part number.

    Projectors and imatrices are left out, and by default so are the files of MTP heads.
    """
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        file = Path(name).name.lower()
        if file.endswith(".gguf") and not _NOT_A_MODEL.search(file) and (with_heads or not file.startswith("mtp-")):
            models.setdefault(_PART_SUFFIX.sub("", name), []).append(name)
    # A model that is there both whole and in parts is read from the whole file.
    return {name: [name] if name in files else files for name, files in models.items()}


def mmproj_files(names: Iterable[str]) -> list[str]:
    """The files among these that hold a vision tower."""
    return [name for name in names if re.fullmatch(r"(?!\._).*mmproj.*\.gguf", Path(name).name, re.IGNORECASE)]


def has_all_parts(parts: list[str]) -> bool:
    stated = _PART_SUFFIX.search(parts[0])
    return len(parts) == (int(stated[1]) if stated else 1)


def type_in_name(name: str) -> str:
    """The last word in a name from `gguf_models`, which by custom is its type, such as Q4_K_M."""
    return re.split(r"[-./]", re.sub("-imat(rix)?", "", name))[-2]


def models_matching(files: Iterable[str], tag: str) -> list[list[str]]:
    """Return the files of each model that the tag may mean: by its file's name, or else its type, or its folder."""
    files = list(files)
    models = gguf_models(files)
    ending = re.compile(rf"(^|[-./]){re.escape(tag)}(-imat(rix)?)?\.gguf$", re.IGNORECASE)
    return (
        [parts for name, parts in gguf_models(files, with_heads=True).items() if tag in (name, *parts)]
        or [parts for name, parts in models.items() if ending.search(name)]
        or [parts for name, parts in models.items() if name.startswith(f"{tag}/")]
    )


def tag_of(name: str, files: Iterable[str]) -> str:
    """A tag that means only this model among the files: its type if that is enough, and else its name."""
    files = list(files)
    is_enough = models_matching(files, type_in_name(name)) == models_matching(files, name)
    return type_in_name(name) if is_enough else name


def read_parts(path: Path, read: Callable[[Path], GGUF]) -> GGUF:
    """Read a GGUF file. If it is a part of a split model, read all the parts and merge their tensors."""
    given = read(path)
    given_metadata, _ = given
    count = Settings(path, given_metadata).get("split.count", int) or 1
    if count <= 1:
        return given
    named = _PART_SUFFIX.search(path.name)
    if not named or int(named[1]) != count:
        raise ModelError(
            f"{path} is one of {count} parts", remedy=f"keep them together, named NAME-00001-of-{count:05}.gguf"
        )
    metadata = given_metadata
    tensors: dict[str, Weight] = {}
    for number in range(count):
        part = path.with_name(_PART_SUFFIX.sub(f"-{number + 1:05}-of-{count:05}", path.name))
        own_metadata, own_tensors = given if part == path else read(part)
        if number == 0:  # the first part has the model's settings
            metadata = own_metadata
        same = all(own_metadata.get(key) == given_metadata.get(key) for key in ("split.count", "split.tensors.count"))
        if not same or own_metadata.get("split.no") != number or own_tensors.keys() & tensors.keys():
            raise ModelError(f"{part} is not part {number + 1} of this model", remedy="download all its parts again")
        tensors |= own_tensors
    if (stated := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise damaged(path, f"its parts have {len(tensors)} tensors, and should have {stated!r:.20}")
    return metadata, tensors
