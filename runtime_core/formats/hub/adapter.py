"""A repository that holds a LoRA adapter. A tag names its subfolder, or its GGUF file as it does a model's."""

from pathlib import Path

from runtime_core.errors import ModelError
from runtime_core.formats.adapter_files import ADAPTER_WEIGHTS
from runtime_core.formats.hub import client
from runtime_core.formats.hub.gguf import models_matching
from runtime_core.formats.locate import ADAPTER_CONFIG


def download_adapter(repository: str, tag: str | None) -> Path:
    """Return the path of the adapter's weights in the local cache. If they are there, the hub is not asked."""
    if folder := client.cached(repository, []):
        cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        if files := _files_of(cached, tag):
            return folder / files[0]
    if files := _files_of(list(client.file_sizes(repository)), tag):
        return client.download(repository, files) / files[0]
    raise ModelError(
        f"{repository} has no {ADAPTER_WEIGHTS} with its {ADAPTER_CONFIG}, and no single GGUF file"
        + (f" for {tag}" if tag else ""),
        remedy=f"check the name, or give a subfolder or a GGUF file as {repository}:NAME",
    )


def _files_of(files: list[str], tag: str | None) -> list[str]:
    """The adapter's files, with the weights first, or none if they are not all there."""
    of_peft = [f"{tag}/{name}" if tag else name for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG)]
    if set(of_peft) <= set(files):
        return of_peft
    ggufs = models_matching(files, tag) if tag else [[name] for name in files if name.endswith(".gguf")]
    return ggufs[0] if len(ggufs) == 1 else []
