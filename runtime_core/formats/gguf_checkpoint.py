"""A GGUF model, with llama.cpp's names translated to transformers'."""

import re
from pathlib import Path
from typing import Any

from runtime_core.errors import ModelError
from runtime_core.formats.checkpoint import Checkpoint, GGUFVocabulary, Settings, damaged
from runtime_core.formats.gguf_file import read_gguf
from runtime_core.graph import Weight

_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rotary_dim": "rope.dimension_count",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
}
_TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.layers": "blk",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_TENSOR_PATTERN = re.compile("|".join(map(re.escape, _TENSORS)))
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# A GGUF has room for three end tokens and converters often fill in one, so llama.cpp also knows these by their text.
_END_OF_TURN = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
}
_CONTROL = 3


class GGUFCheckpoint(Checkpoint):
    format = "gguf"

    def __init__(self, path: Path) -> None:
        self.path = path
        metadata, self._tensors = _read_parts(path)
        self.architecture = Settings(path, metadata).require("general.architecture", str)
        names = {name: f"{self.architecture}.{key}" for name, key in _SETTINGS.items()}
        if names["factor"] not in metadata:
            names["factor"] = f"{self.architecture}.rope.scale_linear"  # its name in older files
        self.settings = self.rope_settings = Settings(path, metadata, names)

    @property
    def tensors(self) -> dict[str, Weight]:
        return self._tensors

    def stored_name(self, name: str) -> str:
        return _TENSOR_PATTERN.sub(lambda match: _TENSORS[match[0]], name)

    @property
    def interleaves_rope(self) -> bool:
        return self.architecture == "llama"

    def vocabulary(self) -> GGUFVocabulary:
        tokens = self.settings.list_of("tokenizer.ggml.tokens", str)
        if not tokens:
            raise ModelError(f"{self.path} has no vocabulary; convert the model again with its tokenizer")
        token_types = self.settings.list_of("tokenizer.ggml.token_type", int) or [1] * len(tokens)
        scores = self.settings.list_of("tokenizer.ggml.scores", float) or [0.0] * len(tokens)
        if not len(tokens) == len(token_types) == len(scores):
            raise damaged(self.path, "its lists of tokens, token types and scores differ in length")
        return GGUFVocabulary(
            path=self.path,
            kind=self.settings.require("tokenizer.ggml.model", str),
            pre_tokenizer=self.settings.get("tokenizer.ggml.pre", str),
            tokens=tokens,
            token_types=token_types,
            scores=scores,
            merges=self.settings.list_of("tokenizer.ggml.merges", str),
            unknown=self._token_id("unknown"),
            add_space_prefix=self.settings.get("tokenizer.ggml.add_space_prefix", bool) is not False,
        )

    def special_tokens(self) -> dict[str, str]:
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        ids = {name: self._token_id(role) for name, role in roles.items()}
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    def adds(self, token: str) -> bool:
        stated = self.settings.get(f"tokenizer.ggml.add_{token}_token", bool)
        by_default = self._is_sentencepiece or self.settings.get("tokenizer.ggml.pre", str) in ("llama-bpe", "llama3")
        return token == "bos" and by_default if stated is None else stated

    def end_tokens(self) -> set[int]:
        declared = {token for role in ("eos", "eot", "eom") if (token := self._token_id(role)) is not None}
        types = self.settings.list_of("tokenizer.ggml.token_type", int)
        control = (token for token, kind in enumerate(types[: len(self._tokens)]) if kind == _CONTROL)
        return declared | {token for token in control if self._tokens[token] in _END_OF_TURN}

    def chat_template(self) -> str | None:
        return self.settings.get("tokenizer.chat_template", str)

    def sampling_defaults(self) -> dict[str, Any]:
        keys = {**_SAMPLING, "repetition_penalty": "penalty_repeat"}
        declared = {name: self.settings.values.get(f"general.sampling.{key}") for name, key in keys.items()}
        return {name: value for name, value in declared.items() if value is not None}

    @property
    def _tokens(self) -> list[str]:
        return self.settings.get("tokenizer.ggml.tokens", list) or []

    @property
    def _is_sentencepiece(self) -> bool:
        return self.settings.get("tokenizer.ggml.model", str) == "llama"

    def _token_id(self, role: str) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        token = self.settings.get(key, int)
        if token is None and self._is_sentencepiece:
            token = {"unknown": 0, "bos": 1, "eos": 2}.get(role)
        if token is None or token in (-1, 2**32 - 1):  # converters write -1 for "none"
            return None
        if not 0 <= token < len(self._tokens):
            raise self.settings.wrong(key, f"below the vocabulary's size, {len(self._tokens)}")
        return token


def _read_parts(path: Path) -> tuple[dict[str, Any], dict[str, Weight]]:
    """Read one file, or every part of the split model that it belongs to."""
    metadata, tensors = read_gguf(path)
    count = Settings(path, metadata).get("split.count", int) or 1
    if count <= 1:
        return metadata, tensors
    named = re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05}\.gguf", path.name)
    if not named:
        raise ModelError(f"{path} is one of {count} parts; keep them together, named NAME-00001-of-{count:05}.gguf")
    parts = [read_gguf(path.with_name(f"{named[1]}-{part + 1:05}-of-{count:05}.gguf")) for part in range(count)]
    return parts[0][0], {name: weight for _, tensors in parts for name, weight in tensors.items()}
