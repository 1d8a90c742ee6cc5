"""Finds the models in a folder, and names them."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from runtime_core import OptionError
from runtime_core.formats.gguf_parts import gguf_models

log = logging.getLogger(__name__)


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
    for inner in filter(os.path.isdir, (folder / name for name in names)):
        try:
            inside = _visible(inner)
        except OSError as error:
            log.warning("%s is passed over: %s", inner, error.strerror)
            continue
        ggufs = _ggufs(inner, inside)
        if len(ggufs) > 1:
            yield from ((f"{inner.name}/{name}", path) for name, path in ggufs.items())
        elif ggufs or "config.json" in inside:
            yield inner.name, inner


def _ggufs(folder: Path, names: list[str]) -> dict[str, Path]:
    return {name[: -len(".gguf")]: folder / parts[0] for name, parts in gguf_models(names).items()}


def _visible(folder: Path) -> list[str]:
    """A name that is not printable may not be Unicode either, and JSON could not hold it."""
    return [name for name in os.listdir(folder) if not name.startswith(".") and name.isprintable()]
