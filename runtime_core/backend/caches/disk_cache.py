"""The cache of compiled models on disk. A damaged or unwritable cache costs time, but never fails a request."""

import contextlib
import logging
import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

import xxhash

from runtime_core.errors import Error, format_bytes
from runtime_core.options import checks

log = logging.getLogger(__name__)

_DEFAULT_BYTES = 16 * 2**30
_LOCK_SECONDS = 5
_ENTRY_NAME = re.compile(r"(?P<key>.+-[0-9a-f]{32})-[0-9a-f]{32}\.compiled")


class DiskCache:
    """Keeps compiled models between runs, within a bound in bytes. Several processes may use it at once.

    An entry is one file, named by its key and checksum. It appears whole, through a rename, and never changes, so
    readers need no lock. Writers take turns under a file lock, which is released if its process dies.
    """

    def __init__(self) -> None:
        import platformdirs  # late, like filelock below, so that backends with no disk cache start faster

        home = os.environ.get("RUNTIME_CORE_CACHE_DIR") or platformdirs.user_cache_path("runtime-core")
        self.folder = Path(os.path.expanduser(home)) / "compiled-models"
        limit = os.environ.get("RUNTIME_CORE_CACHE_BYTES") or _DEFAULT_BYTES
        self.max_bytes = checks.integer("RUNTIME_CORE_CACHE_BYTES", checks.from_text(limit), least=0)
        self._work_folder = self.folder / "unfinished"

    @staticmethod
    def key(label: str, *facts: object) -> str:
        """Make a key from a label, which users see, and the `repr` of every fact that the entry depends on."""
        return f"{re.sub(r'[^A-Za-z0-9.]+', '-', label)}-{xxhash.xxh3_128_hexdigest(repr(facts).encode())}"

    def fetch(self, key: str) -> mmap.mmap | None:
        """Return the key's entry, mapped copy-on-write, or None if it is missing or damaged.

        The mapping stays valid if another process evicts the entry.
        """
        for path in self._paths(key):
            with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
                if path.name == _entry_name(key, file):
                    with contextlib.suppress(OSError):  # a read-only cache still serves
                        os.utime(path)
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                log.warning("%s is damaged, so it is compiled again", path)
            self.discard(key)
        return None

    def store(self, key: str, nbytes: int, write: Callable[[Path], Path]) -> bool:
        """Save an entry, evicting others if need be, and return whether the cache now has it.

        `write` makes a file of about `nbytes` in the empty folder that it is given, and returns the file's path.
        """
        try:
            with self._write_lock():
                if self._paths(key):  # another process was quicker
                    return True
                if not self._make_room(nbytes, already_written=False):
                    return False
                self._work_folder.mkdir()
                written = write(self._work_folder)
                with written.open("rb") as file:
                    name = _entry_name(key, file)
                kept = self._make_room(written.stat().st_size, already_written=True)
                if kept:
                    written.replace(self.folder / name)
                return kept
        except TimeoutError:
            log.info("the compiled model is not saved, since another process is writing to %s", self.folder)
        except OSError as error:
            log.warning(
                "the compiled model is not saved in %s (%s); set RUNTIME_CORE_CACHE_DIR to another folder, "
                "or RUNTIME_CORE_CACHE_BYTES to 0",
                self.folder,
                error.strerror or error,
            )
        return False

    def trim(self) -> None:
        """Evict entries until `max_bytes` holds. A bound of 0 turns the cache off, and evicts nothing."""
        if 0 < self.max_bytes < sum(status.st_size for status in self.entries().values()):
            with contextlib.suppress(OSError), self._write_lock():
                self._make_room(0, already_written=True)

    def discard(self, key: str) -> None:
        for path in self._paths(key):
            with contextlib.suppress(OSError):
                path.unlink()

    def entries(self) -> dict[Path, os.stat_result]:
        """List the entries, least recently used first. Other files in the folder are ignored."""
        found = {}
        for path in self._paths():
            with contextlib.suppress(OSError):
                found[path] = path.stat()
        return dict(sorted(found.items(), key=lambda entry: entry[1].st_mtime_ns))

    def clear(self) -> None:
        try:
            if self.folder.exists():
                with self._write_lock():
                    for path in self._paths():
                        path.unlink(missing_ok=True)
        except TimeoutError:
            raise Error(f"another process is writing to {self.folder}", remedy="try again when it has loaded") from None
        except OSError as error:
            raise Error(f"cannot clear {self.folder}: {error.strerror}", remedy="check its permissions") from error

    def _paths(self, key: str | None = None) -> list[Path]:
        try:
            matches = map(_ENTRY_NAME.fullmatch, os.listdir(self.folder))
        except OSError:
            return []
        return [self.folder / match[0] for match in matches if match and key in (None, match["key"])]

    @contextlib.contextmanager
    def _write_lock(self) -> Iterator[None]:
        import filelock

        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries hold weights, which may be private
        with filelock.FileLock(self.folder / "lock", timeout=_LOCK_SECONDS):
            shutil.rmtree(self._work_folder, ignore_errors=True)  # what a killed writer left
            try:
                yield
            finally:
                shutil.rmtree(self._work_folder, ignore_errors=True)

    def _make_room(self, nbytes: int, *, already_written: bool) -> bool:
        """Evict entries so that a new one of `nbytes` fits, or return False if it is too large.

        The cache takes at most `max_bytes`, and at most half of the disk space that would be free without it.
        """
        sizes = {path: status.st_size for path, status in self.entries().items()}
        held = sum(sizes.values())
        free_without_cache = shutil.disk_usage(self.folder).free + held + (nbytes if already_written else 0)
        bound = min(self.max_bytes, free_without_cache // 2)
        if nbytes > bound:
            log.info("the compiled model of %s is not saved: the bound is %s", *map(format_bytes, (nbytes, bound)))
            return False
        for path, size in sizes.items():
            if held + nbytes > bound:
                path.unlink(missing_ok=True)
                held -= size
        return True


def label_of(entry: Path) -> str:
    """Return the label that was given to `DiskCache.key` for this entry."""
    return entry.name.rsplit("-", 2)[0]


def source_digest(*packages: ModuleType) -> str:
    """Hash these packages' Python source, for a key. The source can change while the version stays the same."""
    files = [path for package in packages for path in sorted(Path(package.__path__[0]).rglob("*.py"))]
    return xxhash.xxh3_128_hexdigest(b"\0".join(path.read_bytes() for path in files))


def _entry_name(key: str, file: BinaryIO) -> str:
    checksum = xxhash.xxh3_128()
    while piece := file.read(2**18):
        checksum.update(piece)
    return f"{key}-{checksum.hexdigest()}.compiled"
