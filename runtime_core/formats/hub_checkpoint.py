"""A model on the Hugging Face hub. What is cached is used without asking the hub again."""

import contextlib
import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from runtime_core.errors import ModelError
from runtime_core.formats.folder_checkpoint import WEIGHTS_INDEX, FolderCheckpoint
from runtime_core.formats.safetensors_file import element_type
from runtime_core.graph import Weight

log = logging.getLogger(__name__)

_REQUIRED = ["config.json", "tokenizer.json"]
_OPTIONAL = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    WEIGHTS_INDEX,
]


class HubCheckpoint(FolderCheckpoint):
    """Weights are downloaded last, so that a model that we cannot run is refused first."""

    def __init__(self, repository: str, *, headers_only: bool) -> None:
        self._repository, self._headers_only = repository, headers_only
        folder = _cached(repository) or _download(repository, _REQUIRED + _OPTIONAL)
        if not (folder / "config.json").exists():
            raise ModelError(f"{repository} has no config.json; if it holds GGUF files, download one and give its path")
        super().__init__(folder)

    @cached_property
    def tensors(self) -> dict[str, Weight]:
        if not self._has_weights():
            if self._headers_only:
                return self._remote_headers()
            _download(self._repository, [WEIGHTS_INDEX, "model.safetensors"], self.path.name)
            if not self._has_weights():
                _download(self._repository, self.shard_names(), self.path.name)
            if not self._has_weights():
                raise ModelError(f"{self._repository} has no safetensors weights; choose a repository that does")
        return super().tensors

    def _has_weights(self) -> bool:
        return all((self.path / name).exists() for name in self.shard_names())

    def _remote_headers(self) -> dict[str, Weight]:
        with _explained(self._repository):
            shards = huggingface_hub.get_safetensors_metadata(self._repository, revision=self.path.name).files_metadata
        return {
            name: Weight(
                name=name,
                type=element_type(entry.dtype, entry.shape, entry.data_offsets[1] - entry.data_offsets[0]),
                shape=(*entry.shape,) or (1,),
                storage=b"",
            )
            for shard in shards.values()
            for name, entry in shard.tensors.items()
        }


def _cached(repository: str) -> Path | None:
    with _explained(repository):
        try:
            folder = Path(
                huggingface_hub.snapshot_download(
                    repository, allow_patterns=_REQUIRED + _OPTIONAL, local_files_only=True
                )
            )
        except LocalEntryNotFoundError:
            return None
    return folder if all((folder / name).exists() for name in _REQUIRED) else None


def _download(repository: str, files: list[str], revision: str | None = None) -> Path:
    log.info("fetching %s from %s", ", ".join(files), repository)
    with _explained(repository):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=files, revision=revision))


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise ModelError(f"{repository} is gated; accept its terms on the hub, then run `hf auth login`") from error
    except RepositoryNotFoundError as error:
        raise ModelError(
            f"{repository} is neither a local path nor a model on the hub; check the name, or run `hf auth login`"
        ) from error
    except Exception as error:  # the client passes on the errors of its transport and of the disk, of many classes
        cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        raise ModelError(
            f"{repository} is not a local path, and fetching it from the hub failed ({cause:.200}); "
            "check the name, the connection and the free disk space"
        ) from error
