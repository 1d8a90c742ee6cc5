"""Opens one model of a repository of GGUF files. A tag names it by type or by file, as in `owner/name:Q4_K_M`."""

import re
from collections.abc import Iterable
from pathlib import Path

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint
from runtime_core.formats.files import zeros
from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint
from runtime_core.formats.gguf_file import GGUF, HeaderCutOff, parse_gguf
from runtime_core.formats.gguf_parts import gguf_models, mmproj_files
from runtime_core.formats.hub import client

_FIRST_READ_BYTES = 2**21


def open_gguf(repository: str, tag: str) -> Checkpoint:
    """Open the model from the local cache if all its parts are there, and else from its headers on the hub."""
    latest = client.cached(repository, [])
    snapshots = (latest, *latest.parent.iterdir()) if latest else ()  # the model may be in an earlier revision
    for folder in snapshots:
        cached = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        found = models_matching(cached, tag)
        if len(found) == 1 and _has_all_parts(found[0]):
            return _CachedGGUF(folder / found[0][0], [cached[name] for name in mmproj_files(cached)])
    sizes = client.file_sizes(repository)
    found = models_matching(sizes, tag)
    if len(found) > 1:
        raise ModelError(
            f"{repository} has {len(found)} files for {tag}", remedy=f"name one, as in {repository}:{found[0][0]}"
        )
    if not found:
        remedy = how_to_choose(repository, sizes) or f"it has none at all, so try {repository} alone"
        raise ModelError(f"{repository} has no GGUF file for {tag}", remedy=remedy)
    mmproj = min(mmproj_files(sizes), key=sizes.__getitem__, default=None)
    return _RemoteGGUF(repository, {name: sizes[name] for name in found[0]}, mmproj)


def how_to_choose(repository: str, files: Iterable[str]) -> str | None:
    """Make a remedy that lists the tags of the GGUF models among these files, or None if there are none."""
    tags = list(dict.fromkeys(re.split(r"[-./]", re.sub("-imat(rix)?", "", name))[-2] for name in gguf_models(files)))
    return f"name a GGUF file by its type, as in {repository}:{tags[0]}, from: {', '.join(tags)}" if tags else None


class _CachedGGUF(GGUFCheckpoint):
    """A model in the local cache. An mmproj there is from the same repository, and so its own whatever its name."""

    def __init__(self, path: Path, mmprojs: list[Path]) -> None:
        super().__init__(path)
        self._mmprojs = mmprojs

    def fetch_mmproj(self) -> Path | None:
        return min(self._mmprojs, key=lambda path: path.stat().st_size, default=None)


class _RemoteGGUF(GGUFCheckpoint):
    """A GGUF model that is not downloaded. Its headers are fetched by range requests, and its tensors are zeros."""

    has_only_headers = True

    def __init__(self, repository: str, sizes: dict[str, int], mmproj: str | None) -> None:
        self._mmproj = mmproj
        self._repository = repository
        self._sizes = sizes
        super().__init__(Path(repository, next(iter(sizes))), self._read_header)

    def with_weights(self) -> Checkpoint:
        files = list(self._sizes)
        return GGUFCheckpoint(client.download(self._repository, files) / files[0])

    def fetch_mmproj(self) -> Path | None:
        return client.download(self._repository, [self._mmproj]) / self._mmproj if self._mmproj else None

    def _read_header(self, path: Path) -> GGUF:
        """Fetch more and more of the file's start, until that holds the whole header."""
        name = path.relative_to(self._repository).as_posix()
        header = b""
        if not (size := self._sizes.get(name)):
            raise ModelError(f"{path} is missing or empty on the hub", remedy="choose another file")
        while True:
            wanted = min(size, max(_FIRST_READ_BYTES, 4 * len(header)))
            header += client.read_range(self._repository, name, len(header), wanted)
            try:
                return parse_gguf(path, header, zeros(size))
            except HeaderCutOff:
                if len(header) != wanted or wanted == size:  # there is no more to fetch
                    raise


def models_matching(files: Iterable[str], tag: str) -> list[list[str]]:
    """Return the files of each model that the tag may mean. A match of a whole file name comes before any other."""
    files = list(files)
    ending = re.compile(rf"(^|[-./]){re.escape(tag)}(-imat(rix)?)?\.gguf$", re.IGNORECASE)
    named = [parts for name, parts in gguf_models(files, with_heads=True).items() if tag in (name, *parts)]
    return named or [parts for name, parts in gguf_models(files).items() if ending.search(name)]


def _has_all_parts(parts: list[str]) -> bool:
    stated = re.search(r"-of-(\d{5})\.gguf$", parts[0])
    return len(parts) == (int(stated[1]) if stated else 1)
