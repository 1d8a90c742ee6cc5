"""Decides what a user's name for a model refers to. A file's format is found from its content."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_core.errors import ModelError, OptionError, UnsupportedError
from runtime_core.formats.checkpoint import Checkpoint, only_an_adapter
from runtime_core.formats.files import map_file
from runtime_core.formats.folder_checkpoint import WEIGHTS_INDEX, FolderCheckpoint
from runtime_core.formats.gguf_checkpoint import GGUFCheckpoint
from runtime_core.formats.gguf_parts import gguf_models
from runtime_core.formats.plugin_checkpoint import ask_plugins

if TYPE_CHECKING:
    from runtime_core.formats.hub_id import HubId

ModelSource = str | os.PathLike[str]

ADAPTER_CONFIG = "adapter_config.json"

_OF_AN_ADAPTER = (ADAPTER_CONFIG, "adapter_model.")  # how the names of PEFT's files begin
_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg")


def open_checkpoint(model: ModelSource) -> Checkpoint:
    """Open a file, a folder, a hub id, or another tool's model by its name. No weights are downloaded."""
    path = as_path(model)
    if os.path.isdir(path):
        return _open_folder(path)
    if os.path.lexists(path):
        return _open_file(path)
    from runtime_core.formats.hub_id import hub_id_in  # only now, so that a path starts no later

    if hub_id := hub_id_in(model):
        from runtime_core.formats.hub import open_on_hub  # the hub's client is slow to import

        return open_on_hub(hub_id)
    from runtime_core.formats.other_tools import find_model

    if isinstance(model, str) and (found := find_model(model)):
        return found.open()
    raise ModelError(
        f"{path} does not exist",
        remedy="check the path, or give a hub id as owner/name, or a name from `runtime-core list`",
    )


def as_hub_id(name: ModelSource) -> "HubId":
    """Read a name that is no existing path, and so has to be a hub id or an address."""
    from runtime_core.formats.hub_id import hub_id_in

    if hub_id := hub_id_in(name):
        return hub_id
    raise ModelError(f"{as_path(name)} does not exist", remedy="check the path, or give a hub id as owner/name")


def as_path(model: ModelSource) -> Path:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise OptionError(f"the model is {model!r:.60}", remedy="give a GGUF file, a model's folder or a hub id")
    return Path(os.path.expanduser(model))


def _open_file(path: Path) -> Checkpoint:
    with map_file(path) as content:
        start = content[:16]
    if start.startswith(b"GGUF"):
        return GGUFCheckpoint(path)
    has_safetensors_header = start[4:9] == b"\0\0\0\0{"  # the top of a 64-bit length, and then JSON
    if path.name.startswith(_OF_AN_ADAPTER):
        raise only_an_adapter(path)
    if has_safetensors_header or (path.suffix == ".safetensors" and not start.startswith(_PICKLE_MAGICS)):
        if not os.path.lexists(path.with_name("config.json")):
            raise ModelError(
                f"{path} is a safetensors file with no config.json beside it", remedy="download the whole model"
            )
        return FolderCheckpoint(path.parent, weights=path.name)
    if start.startswith(_PICKLE_MAGICS):
        raise UnsupportedError(
            f"{path} is a zip or a pickle, which can run code", remedy="save the model as safetensors"
        )
    if start.startswith(_OLD_GGML_MAGICS):
        raise UnsupportedError(
            f"{path} is in the GGML format that came before GGUF", remedy="download the model as GGUF"
        )
    if path.name in ("config.json", WEIGHTS_INDEX, "openvino_model.xml", "openvino_model.bin"):
        return _open_folder(path.parent)
    return GGUFCheckpoint(path)  # raises, saying that this is not a GGUF file


def _open_folder(folder: Path) -> Checkpoint:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror}", remedy="check its permissions") from error
    has_config = "config.json" in names
    ggufs = list((gguf_models(names) or gguf_models(names, with_heads=True)).values())
    tensors = [name for name in names if name.endswith(".safetensors") and not name.startswith(_OF_AN_ADAPTER)]
    if has_config and (tensors or WEIGHTS_INDEX in names):
        alone = len(tensors) == 1 and WEIGHTS_INDEX not in names
        return FolderCheckpoint(folder, weights=tensors[0] if alone else None)
    if len(ggufs) == 1:
        return GGUFCheckpoint(folder / ggufs[0][0])
    if ggufs:
        raise ModelError(f"{folder} holds {len(ggufs)} GGUF models", remedy=f"name one, such as {folder / ggufs[0][0]}")
    if any(name.startswith(_OF_AN_ADAPTER) for name in names) and "openvino_model.xml" not in names:
        raise only_an_adapter(folder)
    if not has_config:
        raise ModelError(
            f"{folder} has no config.json and no GGUF file", remedy="give a GGUF file or a whole model's folder"
        )
    if found := ask_plugins(folder):
        return found
    if "openvino_model.xml" in names:
        raise UnsupportedError(
            f"{folder} is an OpenVINO IR model", remedy="install its plugin: pip install ./plugins/openvino"
        )
    if "openvino_language_model.xml" in names:
        raise UnsupportedError(
            f"{folder} is a multimodal OpenVINO export", remedy="use a text model's, or its safetensors"
        )
    return FolderCheckpoint(folder)  # its tokenizer can be used, and reading its tensors names the missing file
