"""A model as transformers saves it: JSON settings beside safetensors files."""

import math
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint, JSONVocabulary, Settings, damaged
from runtime_core.formats.files import read_json, read_text
from runtime_core.formats.folder_names import FolderNames
from runtime_core.formats.safetensors_file import read_safetensors, with_mxfp4_joined
from runtime_core.graph import Weight

WEIGHTS_INDEX = "model.safetensors.index.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# Multimodal models, and the `model_type` of their text part if its settings leave it out.
_MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
# The settings outside such a model's `text_config` that apply to its text part too.
_OUTER_SETTINGS = ("eos_token_id", "quantization_config", "tie_word_embeddings")
# The modules that are no part of the text model. `tower_files` reads those for images, and audio is not supported.
OUTSIDE_THE_TEXT = re.compile(
    r"(model\.)?(language_model\.)*(vision_(tower|model|embedder)|visual|multi_modal_projector|connector|audio_tower"
    r"|embed_(vision|audio))\."
)


class FolderCheckpoint(Checkpoint):
    """A model's folder. `weights` names the safetensors file to use, or one of its shards, if that is known."""

    format = "safetensors"

    def __init__(self, folder: Path, weights: str | None = None) -> None:
        self.path = folder
        self.named_file = weights
        self.settings = Settings(folder / "config.json", read_json(folder / "config.json"))
        self.settings = self.settings.with_defaults({"model_type": self.settings.values.get("speculators_model_type")})
        text_type = _MULTIMODAL.get(self.settings.require("model_type", str))
        if text_type and (text := self.settings.get("text_config", dict)):
            shared = {name: value for name, value in self.settings.values.items() if name in _OUTER_SETTINGS}
            self.settings = Settings(self.settings.path, {"model_type": text_type} | text | shared)
        self.architecture = self.settings.require("model_type", str)

    @cached_property
    def tensors(self) -> dict[str, Weight]:
        stored = {weight.name: weight for weight in self._stored_tensors() if not OUTSIDE_THE_TEXT.match(weight.name)}
        return with_mxfp4_joined(self.path, stored)

    def shard_names(self) -> list[str]:
        """List the safetensors files that hold the weights. They need not exist yet."""
        has_index = (self.path / WEIGHTS_INDEX).exists()
        has_single_file = (self.path / "model.safetensors").exists()
        if self.named_file and not has_index:
            return [self.named_file]
        if self.named_file or (has_index and not has_single_file):
            names = self._optional_settings(WEIGHTS_INDEX).require("weight_map", dict).values()
            if not all(isinstance(name, str) and name.isprintable() and Path(name).name == name for name in names):
                raise damaged(self.path / WEIGHTS_INDEX, "it names a shard outside its folder")
            return [self.named_file] if self.named_file and self.named_file not in names else sorted(set(names))
        if not has_single_file and any(self.path.glob("pytorch_model*.bin")):
            raise ModelError(
                f"{self.path} has only pickled weights, which can run code", remedy="save them as safetensors"
            )
        return ["model.safetensors"]

    def stored_name(self, name: str) -> str:
        return self._names.tensor(name)

    def stored_module(self, name: str) -> set[str]:
        return self._names.module(name)

    def vocabulary(self) -> JSONVocabulary:
        path = self.path / "tokenizer.json"
        if not path.exists():
            raise ModelError(f"{path} is missing", remedy="write it with transformers' `tokenizer.save_pretrained`")
        listed = self._tokenizer_config.get("added_tokens_decoder", dict) or {}
        if not all(key.isdecimal() and isinstance(token, dict) and "content" in token for key, token in listed.items()):
            raise self._tokenizer_config.wrong("added_tokens_decoder", "a token for each id")
        added = {int(key): token for key, token in listed.items()}
        return JSONVocabulary(path=path, text=read_text(path), added_tokens=added)

    def special_tokens(self) -> dict[str, str]:
        tokens = {}
        for source in (self._optional_settings("special_tokens_map.json"), self._tokenizer_config):
            for name, token in source.values.items():
                text = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(text, str):
                    tokens[name] = text
        return tokens

    def adds(self, token: str) -> None:
        return None

    def end_tokens(self) -> set[int]:
        sources = (self.settings, self._generation_config)
        return {token for source in sources for token in source.list_of("eos_token_id", int)}

    def chat_templates(self) -> dict[str, str]:
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        if found := {name: read_text(self.path / file) for name, file in files.items() if (self.path / file).exists()}:
            return found
        stated = self._tokenizer_config.values.get("chat_template")
        if isinstance(stated, list):
            named = self._tokenizer_config.list_of("chat_template", dict)
            return {str(each.get("name")): each["template"] for each in named if isinstance(each.get("template"), str)}
        # A multimodal model's processor saves its template in chat_template.json.
        template = stated or self._optional_settings("chat_template.json").values.get("chat_template")
        return {"default": template} if isinstance(template, str) else {}

    def sampling_defaults(self) -> dict[str, Any]:
        declared = {name: self._generation_config.values.get(name) for name in (*_SAMPLING, "repetition_penalty")}
        declared["logit_bias"] = (
            dict.fromkeys(self._generation_config.list_of("suppress_tokens", int), -math.inf) or None
        )
        if declared["top_k"] == -1:  # how vLLM's users write "keep all"
            declared["top_k"] = 0
        # Without do_sample, transformers decodes greedily, whatever else is set.
        if not self._generation_config.get("do_sample", bool):
            declared["temperature"] = None
        elif declared["temperature"] is None:
            declared["temperature"] = 1.0
        return {name: value for name, value in declared.items() if value is not None}

    def _stored_tensors(self) -> Iterable[Weight]:
        return (weight for name in self.shard_names() for weight in read_safetensors(self.path / name).values())

    @cached_property
    def _names(self) -> FolderNames:
        return FolderNames(self.architecture, self.tensors)

    @cached_property
    def _tokenizer_config(self) -> Settings:
        return self._optional_settings("tokenizer_config.json")

    @cached_property
    def _generation_config(self) -> Settings:
        return self._optional_settings("generation_config.json")

    def _optional_settings(self, name: str) -> Settings:
        """Read a JSON file of the folder. A missing file has no settings."""
        path = self.path / name
        return Settings(path, read_json(path) if path.exists() else {})
