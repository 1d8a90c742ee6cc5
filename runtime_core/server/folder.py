"""Finds the models in a folder, and names them."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from runtime_core import OptionError
from runtime_core.formats.gguf_parts import gguf_models

log = logging.getLogger(__name__)

_DEPTH = 2  # of folders, as in OWNER/REPOSITORY


def models_in(folder: str | os.PathLike[str]) -> dict[str, Path]:
    """Return the GGUF files and the models' folders in `folder`, by name. No file is opened."""
    try:
        found = list(_named_paths(Path(folder).expanduser().absolute()))
    except OSError as error:
        raise OptionError(f"cannot read {folder}: {error.strerror}", remedy="give a folder of models") from None
    if not found:
        raise OptionError(f"{folder} holds no model", remedy="put GGUF files or models' folders into it")
    models: dict[str, Path] = {}
    for name, path in sorted(found):
        if models.setdefault(name, path) != path:
            raise OptionError(f"{models[name]} and {path} would both be named {name}", remedy="rename one")
    return models


def _named_paths(folder: Path) -> Iterator[tuple[str, Path]]:
    names = _visible(folder)
    if "config.json" in names:
        raise OptionError(f"{folder} is itself a model", remedy="give it as MODEL, or give the folder above it")
    yield from _ggufs(folder, names).items()
    yield from _in_folders(folder, names, _DEPTH)


def _in_folders(folder: Path, names: list[str], depth: int) -> Iterator[tuple[str, Path]]:
    for inner in filter(os.path.isdir, (folder / name for name in names if depth)):
        try:
            inside = _visible(inner)
        except OSError as error:
            log.warning("%s is passed over: %s", inner, error.strerror)
            continue
        ggufs = _ggufs(inner, inside)
        deeper = [] if "config.json" in inside and _has_weights(inside) else [*_in_folders(inner, inside, depth - 1)]
        if len(ggufs) > 1 or deeper:
            yield from ((f"{inner.name}/{name}", path) for name, path in [*ggufs.items(), *deeper])
        elif ggufs or "config.json" in inside:
            yield inner.name, inner


def _has_weights(names: list[str]) -> bool:
    """A repository of GGUF files may have a config.json too, with each model in a folder of its own."""
    return any(name.endswith((".safetensors", ".bin")) for name in names)


def _ggufs(folder: Path, names: list[str]) -> dict[str, Path]:
    files = (name for name in names if not os.path.isdir(folder / name))
    return {name[: -len(".gguf")]: folder / parts[0] for name, parts in gguf_models(files).items()}


def _visible(folder: Path) -> list[str]:
    """A name that is not printable may not be Unicode either, and JSON could not hold it."""
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    for name in names:
        if not name.isprintable():
            log.warning("%a is passed over, since its name is not printable", str(folder / name))
    return list(filter(str.isprintable, names))
