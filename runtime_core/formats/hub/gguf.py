"""Opens one model of a repository of GGUF files. A tag names it by type or by file, as in `owner/name:Q4_K_M`."""

from collections.abc import Collection, Mapping
from pathlib import Path

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint
from runtime_core.formats.files import zeros
from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint
from runtime_core.formats.gguf_file import GGUF, HeaderCutOff, parse_gguf
from runtime_core.formats.gguf_parts import gguf_models, has_all_parts, mmproj_files, models_matching, tag_of
from runtime_core.formats.hub import cache, client
from runtime_core.formats.hub.default_type import choose_type
from runtime_core.formats.hub_id import HubId
from runtime_core.formats.stored_model import GGUFWithMmproj

_FIRST_READ_BYTES = 2**21


def open_gguf(name: HubId) -> Checkpoint:
    """Open the model from the local cache if all its parts are there, and else from its headers on the hub."""
    tag = name.tag or downloaded_default(name)
    for folder in cache.snapshots(name) if tag else ():
        files = cache.files_in(folder)
        found = models_matching(files, str(tag))
        if len(found) == 1 and has_all_parts(found[0]):
            return GGUFWithMmproj(folder / found[0][0], [folder / file for file in mmproj_files(files)])
    sizes = client.file_sizes(name)
    return RemoteGGUF(RemoteFiles(name, sizes), choose_parts(name, sizes))


def downloaded_default(name: HubId) -> str | None:
    """The name of the best model among those that are downloaded."""
    paths = {file: folder / file for folder in cache.snapshots(name) for file in cache.files_in(folder)}
    return choose_type(name, {file: path.stat().st_size for file, path in paths.items()}, downloaded=True)


def choose_parts(name: HubId, sizes: Mapping[str, int]) -> list[str]:
    """The files of the model that the tag means, or without a tag of the default one."""
    tag = name.tag or choose_type(name, sizes, downloaded=False)
    found = models_matching(sizes, tag) if tag else []
    if len(found) > 1:
        choices = ", ".join(str(name._replace(tag=parts[0])) for parts in found)
        raise ModelError(f"{name.repository} has {len(found)} files for {tag}", remedy=f"name one: {choices}")
    if not found:
        remedy = how_to_choose(name, sizes) or f"it has none at all, so try {name._replace(tag=None)} alone"
        raise ModelError(f"{name.repository} has no GGUF file for {tag or 'a whole model'}", remedy=remedy)
    return found[0]


def how_to_choose(name: HubId, files: Collection[str]) -> str | None:
    """Make a remedy that lists the tags of the GGUF models among these files, or None if there are none."""
    if not (tags := [tag_of(model, files) for model in gguf_models(files)]):
        return None
    return f"name a GGUF file by its type, as in {name._replace(tag=tags[0])}, from: {', '.join(tags)}"


class RemoteFiles:
    """A repository's GGUF files, whose headers are fetched by range requests."""

    def __init__(self, name: HubId, sizes: Mapping[str, int]) -> None:
        self.name = name
        self.sizes = sizes
        self._headers: dict[str, GGUF] = {}

    def read(self, path: Path) -> GGUF:
        """Read the file at `owner/name/FILE`, with zeros for its tensors."""
        file = path.relative_to(self.name.repository).as_posix()
        if file not in self._headers:
            self._headers[file] = self._fetch_header(path, file)
        return self._headers[file]

    def _fetch_header(self, path: Path, file: str) -> GGUF:
        """Fetch more and more of the file's start, until that holds the whole header."""
        header = b""
        if not (size := self.sizes.get(file)):
            raise ModelError(f"{path} is missing or empty on the hub", remedy="choose another file")
        while True:
            wanted = min(size, max(_FIRST_READ_BYTES, 4 * len(header)))
            header += client.read_range(self.name, file, len(header), wanted)
            try:
                return parse_gguf(path, header, zeros(size))
            except HeaderCutOff:
                if len(header) != wanted or wanted == size:  # there is no more to fetch
                    raise


class RemoteGGUF(GGUFCheckpoint):
    """A GGUF model that is not downloaded. Its tensors are zeros."""

    has_only_headers = True

    def __init__(self, files: RemoteFiles, parts: list[str]) -> None:
        self._name = files.name
        self._parts = parts
        self._mmproj = min(mmproj_files(files.sizes), key=files.sizes.__getitem__, default=None)
        super().__init__(Path(files.name.repository, parts[0]), files.read)

    def with_weights(self) -> Checkpoint:
        return GGUFCheckpoint(client.download(self._name, self._parts) / self._parts[0])

    def fetch_mmproj(self) -> Path | None:
        return client.download(self._name, [self._mmproj]) / self._mmproj if self._mmproj else None
