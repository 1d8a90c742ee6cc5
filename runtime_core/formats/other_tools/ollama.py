"""Ollama's models. A manifest at manifests/HOST/NAMESPACE/MODEL/TAG lists a model's layers, each of which is a blob."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime_core.errors import Error
from runtime_core.formats.checkpoint import Checkpoint, Settings, damaged
from runtime_core.formats.files import read_json, read_text
from runtime_core.formats.other_tools.tool_model import ToolModel, files_at
from runtime_core.formats.stored_model import INCOMPLETE, GGUFWithMmproj, tell_once

_SERVICE_UNIT = Path("/etc/systemd/system/ollama.service")
_SERVICE_MODELS = Path("/usr/share/ollama/.ollama/models")
_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop")
_SAMPLING = {name: name for name in _SAME_NAMES} | {"repeat_penalty": "repetition_penalty"}

Layers = Mapping[str, list[Path]]  # the blobs of each kind, such as "model" or "params"


class OllamaGGUF(GGUFWithMmproj):
    """A model with its projector, system prompt and sampling parameters. `not_applied` describes the other layers."""

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers["model"][0], layers.get("projector", []))
        self._layers = layers
        self.system_prompt = "".join(read_text(path) for path in layers.get("system", []) if path.stat().st_size)
        self._parameters = {name: value for path in layers.get("params", []) for name, value in read_json(path).items()}

    def sampling_defaults(self) -> dict[str, Any]:
        own = {_SAMPLING[name]: value for name, value in self._parameters.items() if name in _SAMPLING}
        return super().sampling_defaults() | own

    def not_applied(self) -> dict[str, str]:
        """What to do about each layer or parameter that is not applied, by its name."""
        remedies = {name: f"it is {value!r:.40}" for name, value in self._parameters.items() if name not in _SAMPLING}
        has_jinja = bool(self.chat_templates())
        for kind, (blob, *_) in self._layers.items():
            if kind in ("template", "prompt"):
                remedies["template"] = "the file's own is used" if has_jinja else "chat needs --chat-template"
            elif kind not in ("model", "projector", "params", "system", "license"):
                flag = {"adapter": "--lora", "draft": "--draft"}.get(kind)
                remedies[kind] = f"give {flag} {blob}" if flag else f"see {blob}"
        return remedies


@dataclass(frozen=True, kw_only=True)
class _OllamaModel(ToolModel):
    layers: Layers

    def _checkpoint(self) -> Checkpoint:
        checkpoint = OllamaGGUF(self.layers)
        notes = checkpoint.not_applied()
        if checkpoint.chat_templates():  # nearly every model has a template in Go that says the same
            notes.pop("template", None)
        if notes:
            described = ", ".join(f"{name} ({remedy})" for name, remedy in notes.items())
            tell_once(f"{self.short_name} runs without these parts of its Modelfile: {described}")
        return checkpoint


def models() -> Iterator[ToolModel]:
    for folder in _folders():
        for name, manifest in files_at(folder / "manifests", 4).items():
            try:
                yield _model(name, manifest, _read_layers(manifest, folder / "blobs"))
            except Error as error:
                tell_once(f"Ollama's {name} is passed over: {error.cause}")


def _model(relative_name: str, manifest: Path, layers: Layers) -> ToolModel:
    host, namespace, model, tag = relative_name.split("/")
    path = f"{host}/{namespace}/{model}"
    shown = path.removeprefix("registry.ollama.ai/library/").removeprefix("registry.ollama.ai/")
    files = [blob for blobs in layers.values() for blob in blobs]
    problem = None if all(map(os.path.isfile, files)) else INCOMPLETE
    return _OllamaModel(
        name=f"ollama:{shown}:{tag}",
        source="ollama",
        format="safetensors" if "tensor" in layers else "gguf",
        path=layers.get("model", [manifest])[0],
        files=files,
        problem=problem if "model" in layers else "it has no GGUF file, as with Ollama's cloud and MLX models",
        tool="Ollama",
        how_to_remove=f"run `ollama rm {shown}:{tag}`",
        repository=f"{namespace}/{model}",
        short_name=f"{model}:{tag}",
        spellings=[f"{shown}:{tag}", f"{path}:{tag}", *([shown] if tag == "latest" else [])],
        abbreviations=[f"{model}:{tag}", model, shown],
        layers=layers,
    )


def _read_layers(manifest: Path, blobs: Path) -> Layers:
    layers: dict[str, list[Path]] = {}
    for layer in Settings(manifest, read_json(manifest)).list_of("layers", dict):
        media_type, digest = (Settings(manifest, layer).require(key, str) for key in ("mediaType", "digest"))
        if not re.fullmatch("sha256[:-][0-9a-fA-F]{64}", digest):
            raise damaged(manifest, f"a layer's digest is {digest!r:.80}")
        kind = media_type.removeprefix("application/vnd.ollama.image.")
        layers.setdefault(kind, []).append(blobs / digest.replace(":", "-"))
    return layers


def _folders() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(given)]
    own = Path(os.path.expanduser("~/.ollama/models"))
    return [own, _folder_of_the_service()] if sys.platform == "linux" else [own]


def _folder_of_the_service() -> Path:
    """The system service runs as another user, and its unit or an override may set OLLAMA_MODELS."""
    overrides = files_at(_SERVICE_UNIT.with_suffix(".service.d"), 1).values()
    variables: dict[str, str] = {}
    for unit in (_SERVICE_UNIT, *(path for path in overrides if path.suffix == ".conf")):
        with contextlib.suppress(OSError, ValueError):
            for line in re.findall(r"^\s*Environment\s*=(.*)", unit.read_text(), re.MULTILINE):
                variables.update(setting.partition("=")[::2] for setting in shlex.split(line))
    return Path(variables.get("OLLAMA_MODELS") or _SERVICE_MODELS)
