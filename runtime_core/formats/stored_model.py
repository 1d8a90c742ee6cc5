"""A model that is on this machine's disk and has a name there, in the hub's cache or in another tool's folder."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint

log = logging.getLogger(__name__)

INCOMPLETE = "its download is incomplete"


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    name: str
    source: str  # "hub", or the tool that owns it
    format: str  # "gguf", "safetensors" or "peft"
    path: Path
    files: Sequence[Path]
    problem: str | None = None


class GGUFWithMmproj(GGUFCheckpoint):
    """A model with the mmproj files that were downloaded with it, which are its own whatever their names."""

    def __init__(self, path: Path, mmprojs: Sequence[Path]) -> None:
        super().__init__(path)
        self._mmprojs = mmprojs

    def fetch_mmproj(self) -> Path | None:
        return min(self._mmprojs, key=lambda path: path.stat().st_size, default=None)


@functools.cache
def tell_once(message: str) -> None:
    """Warn once, though a command may look a name up several times."""
    log.warning("%s", "".join(filter(str.isprintable, message)))
