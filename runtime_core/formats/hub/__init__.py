"""Opens models on the Hugging Face hub. Files in the local cache are used without asking the hub again.

Weights are downloaded last, by `with_weights`, so that a model that cannot run is refused before that.
"""

from collections.abc import Collection

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint
from runtime_core.formats.gguf_parts import gguf_models
from runtime_core.formats.hub import cache, client
from runtime_core.formats.hub.folder import HubFolder, has_safetensors
from runtime_core.formats.hub.gguf import open_gguf
from runtime_core.formats.hub_id import HubId
from runtime_core.formats.locate import ADAPTER_CONFIG


def open_on_hub(name: HubId) -> Checkpoint:
    """Open the GGUF model that the tag names. With no tag, open the safetensors model, or else a default GGUF one."""
    with client.explained(name):
        snapshots = cache.snapshots(name)
        downloaded = [file for folder in snapshots for file in cache.files_in(folder)]
    if not snapshots:
        from runtime_core.formats.other_tools import mention_copies

        mention_copies(name.repository)
    return open_gguf(name) if name.tag or has_only_gguf(_files_of(name, downloaded)) else HubFolder(name)


def has_only_gguf(files: Collection[str]) -> bool:
    return bool(gguf_models(files)) and not has_safetensors(files) and ADAPTER_CONFIG not in files


def _files_of(name: HubId, downloaded: list[str]) -> Collection[str]:
    """Enough of the repository's files to tell its format. A downloaded GGUF file does not rule out safetensors."""
    if has_safetensors(downloaded):
        return downloaded
    if listed := client.cached_listing(name):
        return listed
    if "tokenizer.json" in downloaded and not gguf_models(downloaded):
        return downloaded
    try:
        return client.file_sizes(name)
    except ModelError:
        if not downloaded:
            raise
        return downloaded
