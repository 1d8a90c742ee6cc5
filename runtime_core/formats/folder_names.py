"""The names under which safetensors hold the modules that we know by Llama's, GLM's and Qwen's names."""

import re
from collections.abc import Collection

# Some releases of transformers repeat "language_model.", and some tools put "model." before Qwen's MTP head.
_TEXT_PREFIX = re.compile(
    r"^language_model\.|^model\.(language_model\.)*(?=mtp\.)|(?<=^model\.)((language|text)_model\.)+"
)
# What the files of Mixtral, Granite and LFM2 call some modules, with the usual name of each.
_OTHER_SPELLINGS = {
    ".block_sparse_moe.": ".mlp.",
    ".router.weight": ".gate.weight",
    ".router.layer.weight": ".gate.weight",
    "_moe.input_linear.weight": "_moe.experts.gate_up_proj",
    "_moe.output_linear.weight": "_moe.experts.down_proj",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    ".feed_forward.": ".mlp.",
    ".operator_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    "model.embedding_norm.": "model.norm.",
    ".q_layernorm.": ".q_norm.",
    ".k_layernorm.": ".k_norm.",
    ".self_attn.out_proj.": ".self_attn.o_proj.",
}
_GEMMA4 = {".mlp.gate.": ".router.proj.", ".mlp.experts.": ".experts."}
# The usual name and the family's own, for those that cannot be told from the file's names alone.
_OWN_SPELLINGS = {
    "gpt_oss": {".mlp.gate.": ".mlp.router."},
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "granitemoehybrid": {
        ".mlp.shared_experts.": ".mlp.",
        ".mlp.gate_up_proj.": ".shared_mlp.input_linear.",
        ".mlp.down_proj.": ".shared_mlp.output_linear.",
    },
    "nemotron_h": {
        "model.embed_tokens.": "model.embeddings.",
        "model.norm.": "model.norm_f.",
        ".input_layernorm.": ".norm.",
        **dict.fromkeys([".self_attn.", ".mamba.", ".mlp."], ".mixer."),
    },
}
_OWN_SPELLINGS["nemotron_h_moe"] = _OWN_SPELLINGS["nemotron_h"]  # its name in GGUF, for a PEFT adapter over such a file


class FolderNames:
    """Translates the usual names of tensors to those that a folder has."""

    def __init__(self, architecture: str, stored: Collection[str]) -> None:
        self._stored = {re.sub(r"^backbone\.", "model.", _TEXT_PREFIX.sub("", name)): name for name in stored}
        found = [(usual, other) for other, usual in _OTHER_SPELLINGS.items() if any(other in name for name in stored)]
        self._spellings = [*_OWN_SPELLINGS.get(architecture, {}).items(), *found]

    def tensor(self, name: str) -> str:
        for usual, own in self._spellings:
            name = name.replace(usual, own)
        return self._stored.get(name, name)

    def module(self, name: str) -> set[str]:
        return {stored for plain, stored in self._stored.items() if plain.startswith(f"{name}.")}
