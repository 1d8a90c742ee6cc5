"""A model as transformers saves it: JSON settings beside safetensors files."""

from functools import cached_property
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint, JSONVocabulary, Settings, damaged
from runtime_core.formats.files import read_json, read_text
from runtime_core.formats.safetensors_file import read_safetensors
from runtime_core.graph import Weight

WEIGHTS_INDEX = "model.safetensors.index.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class FolderCheckpoint(Checkpoint):
    format = "safetensors"

    def __init__(self, folder: Path) -> None:
        self.path = folder
        config = read_json(folder / "config.json")
        self.settings = Settings(folder / "config.json", config)
        self.architecture = self.settings.require("model_type", str)
        # transformers has kept RoPE's settings at the top level, in `rope_scaling` and in `rope_parameters`.
        nested = self.settings.get("rope_scaling", dict) or self.settings.get("rope_parameters", dict) or {}
        self.rope_settings = Settings(self.settings.path, {**config, "rope_type": nested.get("type"), **nested})

    @cached_property
    def tensors(self) -> dict[str, Weight]:
        shards = (read_safetensors(self.path / name) for name in self.shard_names())
        return {name: weight for shard in shards for name, weight in shard.items()}

    def shard_names(self) -> list[str]:
        if (self.path / WEIGHTS_INDEX).exists() and not (self.path / "model.safetensors").exists():
            names = self._optional(WEIGHTS_INDEX).require("weight_map", dict).values()
            if not all(isinstance(name, str) and name.isprintable() and Path(name).name == name for name in names):
                raise damaged(self.path / WEIGHTS_INDEX, "it names a shard outside its folder")
            return sorted(set(names))
        if not (self.path / "model.safetensors").exists() and any(self.path.glob("pytorch_model*.bin")):
            raise ModelError(f"{self.path} has only pickled weights, which can run code; save them as safetensors")
        return ["model.safetensors"]

    def stored_name(self, name: str) -> str:
        return name

    def vocabulary(self) -> JSONVocabulary:
        path = self.path / "tokenizer.json"
        if not path.exists():
            raise ModelError(f"{path} is missing; write it with transformers' `tokenizer.save_pretrained`")
        return JSONVocabulary(path=path, text=read_text(path))

    def special_tokens(self) -> dict[str, str]:
        tokens = {}
        for source in (self._optional("special_tokens_map.json"), self._tokenizer_config):
            for name, token in source.values.items():
                text = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(text, str):
                    tokens[name] = text
        return tokens

    def adds(self, token: str) -> None:
        return None

    def end_tokens(self) -> set[int]:
        return {token for source in (self.settings, self._generation) for token in source.list_of("eos_token_id", int)}

    def chat_template(self) -> str | None:
        if (path := self.path / "chat_template.jinja").exists():
            return read_text(path)
        template = self._tokenizer_config.values.get("chat_template")
        if isinstance(template, list):
            named = self._tokenizer_config.list_of("chat_template", dict)
            template = next((entry.get("template") for entry in named if entry.get("name") == "default"), None)
        return template if isinstance(template, str) else None

    def sampling_defaults(self) -> dict[str, Any]:
        declared = {name: self._generation.values.get(name) for name in (*_SAMPLING, "repetition_penalty")}
        if not self._generation.get("do_sample", bool):  # transformers then decodes greedily, whatever else is set
            declared["temperature"] = None
        elif declared["temperature"] is None:
            declared["temperature"] = 1.0
        return {name: value for name, value in declared.items() if value is not None}

    @cached_property
    def _tokenizer_config(self) -> Settings:
        return self._optional("tokenizer_config.json")

    @cached_property
    def _generation(self) -> Settings:
        return self._optional("generation_config.json")

    def _optional(self, name: str) -> Settings:
        path = self.path / name
        return Settings(path, read_json(path) if path.exists() else {})
