"""Another tool's model, and the names that it goes by."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint
from runtime_core.formats.gguf_parts import gguf_models, has_all_parts, mmproj_files, type_in_name
from runtime_core.formats.locate import open_checkpoint
from runtime_core.formats.stored_model import INCOMPLETE, GGUFWithMmproj, StoredModel, tell_once

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ToolModel(StoredModel):
    """Its `name` is the full one, which begins with its `source` and a colon."""

    tool: str
    how_to_remove: str
    repository: str  # the owner/name that it came from, if that is known
    short_name: str
    spellings: Sequence[str]
    abbreviations: Sequence[str]  # which count only if no model is spelled so
    mmprojs: Sequence[Path] = ()

    def open(self) -> Checkpoint:
        if self.problem:
            raise ModelError(f"{self.short_name} cannot run: {self.problem}", remedy=f"see to it in {self.tool}")
        log.info("%s is %s's %s", self.short_name, self.tool, self.path)
        return self._checkpoint()

    def _checkpoint(self) -> Checkpoint:
        return GGUFWithMmproj(self.path, self.mmprojs) if self.mmprojs else open_checkpoint(self.path)


def ggufs_of(repository: str, files: dict[str, Path], **owner: Any) -> Iterator[ToolModel]:
    """The GGUF models among a hub repository's files. Each goes by its file's name, or its repository's and type."""
    mmprojs = [files[name] for name in mmproj_files(files)] if repository else []
    title = repository.rpartition("/")[2]
    titles = [repository, title, title.lower().removesuffix("-gguf")] if repository else []
    for model, parts in gguf_models(files).items():
        stem = model[: -len(".gguf")]
        full = f"{repository}/{stem}" if repository else stem
        yield ToolModel(
            name=f"{owner['source']}:{full}",
            format="gguf",
            path=files[parts[0]],
            files=[*(files[part] for part in parts), *mmprojs],
            problem=None if has_all_parts(parts) else INCOMPLETE,
            repository=repository,
            short_name=stem.rpartition("/")[2],
            spellings=[full, stem.rpartition("/")[2]],
            abbreviations=[*titles, *(f"{title}:{type_in_name(model)}" for title in titles)],
            mmprojs=mmprojs,
            **owner,
        )


def files_at(folder: Path, *depths: int) -> dict[str, Path]:
    """The files so many levels below the folder, by their relative names. Hidden ones are left out."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.isprintable() and not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        tell_once(f"{folder} is passed over: {error.strerror}")
        return {}
    files = {name: folder / name for name in names if 1 in depths and os.path.isfile(folder / name)}
    deeper = [depth - 1 for depth in depths if depth > 1]
    for name in names if deeper else ():
        files |= {f"{name}/{inner}": path for inner, path in files_at(folder / name, *deeper).items()}
    return files
