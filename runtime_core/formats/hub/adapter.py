"""A repository that holds a LoRA adapter. A tag names its subfolder, or its GGUF file as it does a model's."""

from collections.abc import Collection
from pathlib import Path

from runtime_core.errors import ModelError
from runtime_core.formats.adapter_files import ADAPTER_WEIGHTS
from runtime_core.formats.gguf_parts import models_matching
from runtime_core.formats.hub import cache, client
from runtime_core.formats.hub_id import HubId
from runtime_core.formats.locate import ADAPTER_CONFIG


def download_adapter(name: HubId) -> Path:
    """Return the path of the adapter's weights in the local cache. If they are there, the hub is not asked."""
    with client.explained(name):
        for folder in cache.snapshots(name):
            if files := _files_of(cache.files_in(folder), name.tag):
                return folder / files[0]
    if files := _files_of(client.file_sizes(name), name.tag):
        return client.download(name, files) / files[0]
    raise ModelError(
        f"{name.repository} has no {ADAPTER_WEIGHTS} with its {ADAPTER_CONFIG}, and no single GGUF file"
        + (f" for {name.tag}" if name.tag else ""),
        remedy=f"check the name, or give a subfolder or a GGUF file as {name.repository}:NAME",
    )


def peft_files(files: Collection[str], subfolder: str | None) -> list[str]:
    """A PEFT adapter's files, with the weights first, or none if they are not both there."""
    wanted = [f"{subfolder}/{name}" if subfolder else name for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG)]
    return wanted if set(wanted) <= set(files) else []


def _files_of(files: Collection[str], tag: str | None) -> list[str]:
    ggufs = models_matching(files, tag) if tag else [[name] for name in files if name.endswith(".gguf")]
    return peft_files(files, tag) or (ggufs[0] if len(ggufs) == 1 else [])
