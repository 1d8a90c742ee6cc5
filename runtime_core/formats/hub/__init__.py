"""Opens models on the Hugging Face hub. Files in the local cache are used without asking the hub again.

Weights are downloaded last, by `with_weights`, so that a model that cannot run is refused before that.
"""

from runtime_core.formats.checkpoint import Checkpoint
from runtime_core.formats.hub.folder import HubFolder
from runtime_core.formats.hub.gguf import open_gguf


def open_on_hub(repository: str, tag: str | None) -> Checkpoint:
    """Open the repository's GGUF model that `tag` names, or its safetensors model if there is no tag."""
    return open_gguf(repository, tag) if tag else HubFolder(repository)
