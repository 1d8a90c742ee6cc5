"""A GGUF model, with llama.cpp's names translated to transformers'."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from runtime_core.formats import ollama_gemma, ollama_qwen
from runtime_core.formats.checkpoint import Checkpoint, GGUFVocabulary, Settings, only_an_adapter, unsupported
from runtime_core.formats.gguf_file import GGUF, read_gguf
from runtime_core.formats.gguf_names import SETTINGS, TENSORS
from runtime_core.formats.gguf_parts import read_parts
from runtime_core.formats.gguf_tokens import GGUFTokens
from runtime_core.graph import Weight

_HYBRID_QWENS = ("qwen35", "qwen35moe", "qwen3next")
_FROM_OLLAMA = {"gemma3": ollama_gemma.in_llama_cpps_form} | dict.fromkeys(
    _HYBRID_QWENS, ollama_qwen.in_llama_cpps_form
)
_WITHOUT_KV_HEADS = {  # the kind of such a layer
    "lfm2": "conv",
    **dict.fromkeys(_HYBRID_QWENS, "linear_attention"),
    **dict.fromkeys(("granitehybrid", "nemotron_h", "nemotron_h_moe"), "mamba"),
}
_ONE_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(\w+)_proj")  # Mixtral's first files have a tensor for each expert
_SCORING_FUNCTIONS = {1: "softmax", 2: "sigmoid"}  # by expert_gating_func
_TENSOR_PATTERN = re.compile("|".join(map(re.escape, sorted(TENSORS, key=len, reverse=True))))
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def name_in_gguf(name: str, modules: Mapping[str, str] = TENSORS) -> str:
    """Translate a tensor's name in transformers to llama.cpp's."""
    return _TENSOR_PATTERN.sub(lambda match: modules[match[0]], _ONE_EXPERT.sub(r"ffn_\2.\1", name))


class GGUFCheckpoint(Checkpoint):
    """A model in one GGUF file or several parts. `read` parses one file, and the hub's reads only its header."""

    format = "gguf"

    def __init__(self, path: Path, read: Callable[[Path], GGUF] = read_gguf) -> None:
        self.path = path
        metadata, self._tensors = read_parts(path, read)
        if metadata.get("general.type") == "adapter":
            raise only_an_adapter(path)
        self._tensor_names = dict(TENSORS)
        # In most families, transformers' post_attention_layernorm is the norm before the feed-forward, GGUF's ffn_norm.
        if any(".post_attention_norm." in name for name in self._tensors):
            self._tensor_names["post_attention_layernorm"] = "post_attention_norm"
        if "token_embd_norm.weight" in self._tensors and "output_norm.weight" not in self._tensors:  # as in LFM2
            self._tensor_names["model.norm"] = "token_embd_norm"
        if any(key.startswith("prism.hadamard.") for key in metadata):
            raise unsupported(path, "weights in a rotated basis (prism.hadamard)", "plain weights")
        self.architecture = Settings(path, metadata).require("general.architecture", str)
        if in_llama_cpps_form := _FROM_OLLAMA.get(self.architecture):
            metadata, self._tensors = in_llama_cpps_form((metadata, self._tensors))
        names = {name: f"{self.architecture}.{key}" for name, key in SETTINGS.items()}
        if names["factor"] not in metadata:
            names["factor"] = f"{self.architecture}.rope.scale_linear"  # its name in older files
        self.settings = Settings(path, metadata, names)
        if isinstance(pattern := metadata.get(names["sliding_window_pattern"]), list):
            kinds = ["sliding_attention" if windowed else "full_attention" for windowed in pattern]
            self.settings = self.settings.with_values({"layer_types": kinds})
        self.settings = self.settings.with_defaults({"mscale": 1.0})  # a setting of YaRN for which GGUF has no key
        if "rope_factors_long.weight" in self._tensors:  # GGUF states LongRoPE's amplitude, so none is to be derived
            self.settings = self.settings.with_values({"rope_type": "longrope", "attention_factor": 1.0})
        self.settings = self.settings.with_values(self._implied_settings())

    @property
    def tensors(self) -> dict[str, Weight]:
        return self._tensors

    def stored_name(self, name: str) -> str:
        return name_in_gguf(name, self._tensor_names)

    def fetch_mmproj(self) -> Path | None:
        """Download the mmproj of a model that is being downloaded, if its repository has one."""
        return None

    def vocabulary(self) -> GGUFVocabulary:
        return GGUFTokens(self.settings).vocabulary()

    def special_tokens(self) -> dict[str, str]:
        return GGUFTokens(self.settings).special_tokens()

    def adds(self, token: str) -> bool | None:
        return self.settings.get(f"tokenizer.ggml.add_{token}_token", bool)

    def end_tokens(self) -> set[int]:
        return GGUFTokens(self.settings).end_tokens()

    def chat_templates(self) -> dict[str, str]:
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        return {name: template for name, key in keys.items() if (template := self.settings.get(key, str))}

    def sampling_defaults(self) -> dict[str, Any]:
        keys = {**_SAMPLING, "repetition_penalty": "penalty_repeat"}
        declared = {name: self.settings.values.get(f"general.sampling.{key}") for name, key in keys.items()}
        suppressed = self.settings.list_of("tokenizer.ggml.suppress_tokens", int)
        declared["logit_bias"] = dict.fromkeys(suppressed, -math.inf) or None
        return {name: value for name, value in declared.items() if value is not None}

    def _implied_settings(self) -> dict[str, Any]:
        """The settings of transformers that GGUF states in another way."""
        implied: dict[str, Any] = {"use_qk_norm": any(".attn_q_norm." in name for name in self._tensors)}
        if function := self.settings.get("expert_gating_func", int):
            implied["scoring_func"] = _SCORING_FUNCTIONS.get(function, f"expert_gating_func {function}")
        elif self.architecture == "deepseek2" and not any(".exp_probs_b." in name for name in self._tensors):
            implied["scoring_func"] = "softmax"  # DeepSeek-V2. GLM-4.7-Flash's files may lack the key too
        if self.architecture == "gemma4":
            keys = (name for name in self._tensors if ".attn_k." in name)
            implied["attention_k_eq_v"] = any(name.replace("attn_k", "attn_v") not in self._tensors for name in keys)
        if mtp_layers := self.settings.get("num_nextn_predict_layers", int):  # block_count includes them
            implied["num_hidden_layers"] = self.settings.require("num_hidden_layers", int) - mtp_layers
        if recurrent := self.settings.list_of("recurrent_layers", bool)[: implied.get("num_hidden_layers")]:
            implied["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
        kv_heads = self.settings.list_of("num_key_value_heads", int)[: implied.get("num_hidden_layers")]
        if (kind := _WITHOUT_KV_HEADS.get(self.architecture)) and len(kv_heads) > 1:
            implied["layer_types"] = ["full_attention" if each else kind for each in kv_heads]
            implied["num_key_value_heads"] = max(kv_heads) or None
        elif len(set(kv_heads)) == 1:
            implied["num_key_value_heads"] = kv_heads[0]
        return implied
