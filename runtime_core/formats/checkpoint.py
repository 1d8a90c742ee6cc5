"""One interface to a model's files in any format. Settings and tensors go by their names in transformers."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.graph import Weight

T = TypeVar("T")


def damaged(path: Path | str, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}", remedy="download or convert the model again")


def unsupported(path: Path, what: str, alternatives: str) -> UnsupportedError:
    return UnsupportedError(f"{path} uses {what}, which is not supported", remedy=f"use a model with: {alternatives}")


def only_an_adapter(path: Path | str) -> ModelError:
    return ModelError(f"{path} is an adapter, and no model", remedy="load its base, and give it with lora (--lora)")


@dataclass(frozen=True)
class Settings:
    """Type-checked access to a file's key-value pairs. A value of the wrong type raises `ModelError`.

    `stored_names` translates a setting's name to the file's own key for it, which is also what errors show.
    """

    path: Path
    values: Mapping[str, Any]
    stored_names: Mapping[str, str] = field(default_factory=dict)

    def get(self, name: str, kind: type[T]) -> T | None:
        """Return the value, or None if it is absent. An int is accepted as a float."""
        value = self.values.get(self._stored(name))
        if kind is float and type(value) is int and abs(value) < sys.float_info.max:
            value = float(value)
        if value is None or type(value) is kind:
            return value
        raise self.wrong(name, f"of type {kind.__name__}")

    def require(self, name: str, kind: type[T]) -> T:
        value = self.get(name, kind)
        if value is None:
            raise damaged(self.path, f"it lacks {self._stored(name)}")
        return value

    def positive(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Return a number that must be positive and not absurdly large. Without a `default` it is required."""
        if default is not None and self.get(name, kind) is None:
            return default
        value: Any = self.require(name, kind)
        if not 0 < value < (2**31 if kind is int else 1e30):
            raise self.wrong(name, "a positive number of a usual size")
        return value  # type: ignore[no-any-return]

    def count(self, name: str) -> int:
        """Return a whole number that is 0 if it is absent, and must otherwise be 0 or `positive`."""
        return self.positive(name, int) if self.get(name, int) else 0

    def list_of(self, name: str, kind: type[T]) -> list[T]:
        """Return the value as a list, which is empty if the key is absent. A single value counts as a list of one."""
        value = self.values.get(self._stored(name))
        if value is None:
            return []
        items = value if isinstance(value, list) else [value]
        if set(map(type, items)) - ({int, float} if kind is float else {kind}):
            raise self.wrong(name, f"a list of {kind.__name__}")
        return items

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        return replace(self, values={**self.values, **{self._stored(name): value for name, value in values.items()}})

    def wrong(self, name: str, wanted: str) -> ModelError:
        """Make the error for a setting whose value is not what is `wanted`."""
        stored = self._stored(name)
        return damaged(self.path, f"{stored} is {self.values.get(stored)!r:.60}, and should be {wanted}")

    def _stored(self, name: str) -> str:
        return self.stored_names.get(name, name)


@dataclass(frozen=True, kw_only=True)
class JSONVocabulary:
    """The text of a `tokenizer.json`, which states the tokenizer's whole pipeline."""

    path: Path
    text: str
    added_tokens: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)  # as `tokenizer_config.json` lists them


@dataclass(frozen=True, kw_only=True)
class GGUFVocabulary:
    """A GGUF file's token lists. The file only names the tokenizer's pipeline, in `kind` and `pre_tokenizer`."""

    path: Path
    kind: str
    pre_tokenizer: str | None
    tokens: list[str]
    token_types: list[int]
    scores: list[float]
    merges: list[str]
    unknown: int | None
    add_space_prefix: bool
    model_name: str
    # Only an encoder's vocabulary has the rest.
    first: int | None = None  # the token before a text, such as [CLS]
    separator: int | None = None  # the token after a text
    lowercase: bool = True  # for WordPiece
    strip_accents: bool = True
    character_map: bytes = b""  # SentencePiece's compiled normalisation, for Unigram


class Checkpoint(ABC):
    """A model's settings, tensors and tokenizer files. Opening a checkpoint reads only headers.

    Tensors are views of memory-mapped files. For a model on the hub that is not downloaded yet they read as zeros, and
    `with_weights` gives the real ones.
    """

    path: Path
    format: str
    architecture: str
    settings: Settings
    has_only_headers = False  # whether its tensors are already known, and their values still to be downloaded
    system_prompt = ""  # for a chat that begins with none. Only Ollama stores one with a model

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Weight]:
        """Every tensor, by its stored name."""

    @abstractmethod
    def stored_name(self, name: str) -> str:
        """Translate a tensor's name in transformers to its key in `tensors`."""

    def stored_module(self, name: str) -> set[str]:
        """The keys in `tensors` of a module that has this name in transformers."""
        prefix = f"{self.stored_name(name)}."
        return {stored for stored in self.tensors if stored.startswith(prefix)}

    @property
    def draft_head(self) -> str | None:
        """The kind of draft head that this is, "eagle3" or "dflash", or None for a model that can run alone."""
        values = self.settings.values
        names = f"{self.architecture} {values.get('architectures')} {values.get('speculators_model_type')}".lower()
        if "dflash" in names or "dspark" in names or "dflash_config" in values:  # DSpark extends DFlash
            return "dflash"
        if "eagle3" in names or ("draft_vocab_size" in values and values.get("num_hidden_layers") == 1):
            return "eagle3"
        return None

    @property
    def is_downloaded(self) -> bool:
        """Whether `with_weights` has nothing to fetch."""
        return not self.has_only_headers

    def with_weights(self) -> "Checkpoint":
        """Return this model with its weights on this machine, downloading them if need be."""
        return self

    @abstractmethod
    def vocabulary(self) -> JSONVocabulary | GGUFVocabulary: ...

    @abstractmethod
    def special_tokens(self) -> dict[str, str]:
        """The texts of `bos_token`, `eos_token` and the like."""

    @abstractmethod
    def adds(self, token: str) -> bool | None:
        """Whether tokenizing raw text adds the token "bos" or "eos". None leaves that to the tokenizer."""

    @abstractmethod
    def end_tokens(self) -> set[int]:
        """The ids of the tokens that end an answer."""

    @abstractmethod
    def chat_templates(self) -> dict[str, str]:
        """The Jinja chat templates by name, such as "default" and "tool_use". There may be none."""

    @abstractmethod
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling options that the model's files declare, by their names in `Options`."""
