"""A GGUF file's vocabulary, its special tokens and those that end an answer."""

from typing import Any

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import GGUFVocabulary, Settings, damaged

# GGUF has keys for three end tokens, but converters often fill in only one, or mark them as plain text. So these are
# also recognised by their text, as in llama.cpp.
_END_OF_TURN = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
}
_END_IF_CONTROL = {"</s>", "<eos>", "<EOT>"}  # only as control tokens: in Gemma, "</s>" is an HTML tag
_ALWAYS_CONTROL = {*_END_OF_TURN, "<start_of_turn>"}
_CONTROL_TYPE = 3  # in tokenizer.ggml.token_type


class GGUFTokens:
    """Reads the keys under `tokenizer.ggml`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def vocabulary(self) -> GGUFVocabulary:
        tokens = self._settings.list_of("tokenizer.ggml.tokens", str)
        if not tokens:
            raise ModelError(
                f"{self._settings.path} has no vocabulary", remedy="convert the model again with its tokenizer"
            )
        token_types = self._settings.list_of("tokenizer.ggml.token_type", int) or [1] * len(tokens)
        scores = self._settings.list_of("tokenizer.ggml.scores", float) or [0.0] * len(tokens)
        if not len(tokens) == len(token_types) == len(scores):
            raise damaged(self._settings.path, "its lists of tokens, token types and scores differ in length")
        if self._settings.get("tokenizer.ggml.model", str) in ("gpt2", "gemma4"):
            self._settings.require("tokenizer.ggml.merges", list)
        return GGUFVocabulary(
            path=self._settings.path,
            kind=self._settings.require("tokenizer.ggml.model", str),
            pre_tokenizer=self._settings.get("tokenizer.ggml.pre", str),
            tokens=tokens,
            token_types=[
                _CONTROL_TYPE if text in _ALWAYS_CONTROL else kind
                for text, kind in zip(tokens, token_types, strict=True)
            ],
            scores=scores,
            merges=self._settings.list_of("tokenizer.ggml.merges", str),
            unknown=self._token_id("unknown"),
            add_space_prefix=self._settings.get("tokenizer.ggml.add_space_prefix", bool) is not False,
            model_name=self._settings.get("general.name", str) or "",
            **self._of_an_encoder(),
        )

    def special_tokens(self) -> dict[str, str]:
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        ids = {name: self._token_id(role) for name, role in roles.items()}
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    def end_tokens(self) -> set[int]:
        declared = {token for role in ("eos", "eot", "eom") if (token := self._token_id(role)) is not None}
        types = self._settings.list_of("tokenizer.ggml.token_type", int) or [1] * len(self._tokens)
        return declared | {
            token
            for token, (text, kind) in enumerate(zip(self._tokens, types, strict=False))
            if text in _END_OF_TURN or (kind == _CONTROL_TYPE and text in _END_IF_CONTROL)
        }

    def _of_an_encoder(self) -> dict[str, Any]:
        if self._settings.get("tokenizer.ggml.model", str) not in ("bert", "t5"):
            return {}

        def first_stated(*roles: str) -> int | None:
            return next((token for token in map(self._token_id, roles) if token is not None), None)

        lowercase = self._settings.get("tokenizer.ggml.normalizer.lowercase", bool) is not False
        strip_accents = self._settings.get("tokenizer.ggml.normalizer.strip_accents", bool)
        character_map = self._settings.list_of("tokenizer.ggml.precompiled_charsmap", int)
        return {
            "first": first_stated("cls", "bos"),
            "separator": first_stated("seperator", "eos"),  # so spelt in the format
            "lowercase": lowercase,
            "strip_accents": lowercase if strip_accents is None else strip_accents,
            "character_map": bytes(byte & 0xFF for byte in character_map),
        }

    @property
    def _tokens(self) -> list[str]:
        return self._settings.get("tokenizer.ggml.tokens", list) or []

    @property
    def _is_sentencepiece(self) -> bool:
        return self._settings.get("tokenizer.ggml.model", str) == "llama"

    def _token_id(self, role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        token = self._settings.get(key, int)
        if token is None and self._is_sentencepiece:
            token = {"unknown": 0, "bos": 1, "eos": 2}.get(role)
        if token is None or token in (-1, 2**32 - 1):  # converters write -1 for "none"
            return None
        if not 0 <= token < len(self._tokens):
            raise self._settings.wrong(key, f"below the vocabulary's size, {len(self._tokens)}")
        return token
