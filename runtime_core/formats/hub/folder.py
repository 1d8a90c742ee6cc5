"""A repository that holds a model as transformers saves it."""

import contextlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import NotASafetensorsRepoError

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint, only_an_adapter
from runtime_core.formats.files import zeros
from runtime_core.formats.folder_checkpoint import WEIGHTS_INDEX, FolderCheckpoint
from runtime_core.formats.hub import client
from runtime_core.formats.hub.gguf import how_to_choose
from runtime_core.formats.hub_id import HubId
from runtime_core.formats.locate import ADAPTER_CONFIG
from runtime_core.formats.safetensors_file import element_type
from runtime_core.formats.tasks import MODULES, read_modules, task_of
from runtime_core.graph import Weight

_SMALL_FILES = [
    *("config.json", "tokenizer.json", "mask_embedding.pt"),
    *("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", WEIGHTS_INDEX),
    *("preprocessor_config.json", "processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    *(MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"),
]


class HubFolder(FolderCheckpoint):
    """A repository of which only the small files are downloaded. The tensors' shapes come from remote headers."""

    def __init__(self, name: HubId, *, refresh: bool = False) -> None:
        folder = None if refresh else client.cached(name, _SMALL_FILES)
        if folder is None or _missing_file(folder) or _may_lack_modules(name, folder):
            folder = client.download(name, _SMALL_FILES)
        self._name = name
        self._commit = name._replace(revision=folder.name)  # the cache names a snapshot's folder by its commit
        if missing := _missing_file(folder):
            raise self._lacks(missing)
        super().__init__(folder)
        self._fetch_from_modules("config.json", kinds=("Pooling", "Dense", "LogitScore"))

    @property
    def is_downloaded(self) -> bool:
        return self._has_weights()

    def with_weights(self) -> Checkpoint:
        if not self._has_weights():
            client.download(self._commit, [WEIGHTS_INDEX, "model.safetensors"])
        if not self._has_weights():
            client.download(self._commit, self.shard_names())
        if not self._has_weights():
            raise self._lacks("safetensors weights")
        self._fetch_from_modules("model.safetensors", kinds=("Dense",))
        return FolderCheckpoint(self.path)

    def _fetch_from_modules(self, name: str, kinds: tuple[str, ...]) -> None:
        files = [f"{module.folder}/{name}" for module in read_modules(self.path) if module.kind in kinds]
        if missing := [file for file in files if not (self.path / file).exists()]:
            client.download(self._commit, missing)

    def _has_weights(self) -> bool:
        return all((self.path / name).exists() for name in self.shard_names())

    def _stored_tensors(self) -> Iterable[Weight]:
        if self._has_weights():
            return super()._stored_tensors()
        shards = {}
        with client.explained(self._name), contextlib.suppress(NotASafetensorsRepoError):
            metadata = huggingface_hub.get_safetensors_metadata(self._name.repository, revision=self.path.name)
            shards = metadata.files_metadata
        if not shards:
            raise self._lacks("safetensors weights")
        entries = {name: entry for shard in shards.values() for name, entry in shard.tensors.items()}
        sizes = {name: entry.data_offsets[1] - entry.data_offsets[0] for name, entry in entries.items()}
        storage = zeros(max(sizes.values(), default=0))
        return [
            Weight(
                name=name, type=element_type(x.dtype, x.shape, sizes[name]), shape=(*x.shape,) or (1,), storage=storage
            )
            for name, x in entries.items()
        ]

    def _lacks(self, what: str) -> ModelError:
        files = client.file_sizes(self._name)
        if ADAPTER_CONFIG in files:
            return only_an_adapter(self._name.repository)
        remedy = how_to_choose(self._name, files)
        otherwise = "choose another repository, or fetch it with `hf download` and give its folder"
        return ModelError(f"{self._name.repository} has no {what}", remedy=remedy or otherwise)


def has_safetensors(files: Collection[str]) -> bool:
    return "config.json" in files and ("model.safetensors" in files or WEIGHTS_INDEX in files)


def _missing_file(folder: Path) -> str | None:
    """Name a required file that the folder lacks, if there is one. A draft head needs no tokenizer."""
    if not (folder / "config.json").exists():
        return "config.json"
    return None if (folder / "tokenizer.json").exists() or FolderCheckpoint(folder).draft_head else "tokenizer.json"


def _may_lack_modules(name: HubId, folder: Path) -> bool:
    """Whether transformers may have cached an embedder without the files that say how it pools."""
    if (folder / MODULES).exists():
        return False
    if task_of(FolderCheckpoint(folder)) != "embed" and not re.search("embed|rerank", name.repository.lower()):
        return False
    return MODULES in (client.cached_listing(name) or [MODULES])
