"""Writes random weights in the shape of Qwen3-30B-A3B: 128 experts, of which 8 are active, in 12 of its 48 layers."""

import sys
from pathlib import Path

import gguf
import numpy as np

from benchmarks.prepare import add_vocabulary, finish_file
from runtime_core.testing.tiny import random_weight

_LAYERS, _WIDTH, _HEADS, _KV_HEADS, _HEAD_SIZE = 12, 2048, 32, 4, 128
_EXPERTS, _ACTIVE, _EXPERT_WIDTH = 128, 8, 768
# What a layer adds to a token's row is kept small. The token then decides its experts, and they are chosen evenly.
_SPREAD = 0.003


def random_model(path: Path, *, vocabulary_of: Path) -> Path:
    """Return the file, first writing it if need be, with the tokenizer of another GGUF file."""
    if path.exists():
        return path
    print(f"making {path.name}", file=sys.stderr)
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "qwen3moe")
    _add_settings(writer)
    _add_tensors(writer, add_vocabulary(writer, vocabulary_of))
    finish_file(writer)
    return unfinished.rename(path)


def _add_settings(writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(_LAYERS)
    writer.add_context_length(32_768)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_ACTIVE * _EXPERT_WIDTH)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_key_length(_HEAD_SIZE)
    writer.add_value_length(_HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(_EXPERTS)
    writer.add_expert_used_count(_ACTIVE)
    writer.add_expert_feed_forward_length(_EXPERT_WIDTH)


def _add_tensors(writer: gguf.GGUFWriter, vocab_size: int) -> None:
    def add_matrix(name: str, *shape: int, spread: float = _SPREAD) -> None:
        """Every layer gets the same values, which is quick, and still has its own pages in the file."""
        values = random_weight(name.split(".")[-1], *shape, type_name="Q4_K", spread=spread).stored()
        writer.add_tensor(f"{name}.weight", values.reshape(*shape[:-1], -1), raw_dtype=gguf.GGMLQuantizationType.Q4_K)

    random = np.random.default_rng(0)
    add_matrix("token_embd", vocab_size, _WIDTH, spread=1)
    add_matrix("output", vocab_size, _WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(_WIDTH, np.float32))
    gains = {"attn_norm": _WIDTH, "ffn_norm": _WIDTH, "attn_q_norm": _HEAD_SIZE, "attn_k_norm": _HEAD_SIZE}
    matrices = {
        "attn_q": (_HEADS * _HEAD_SIZE, _WIDTH),
        **dict.fromkeys(("attn_k", "attn_v"), (_KV_HEADS * _HEAD_SIZE, _WIDTH)),
        "attn_output": (_WIDTH, _HEADS * _HEAD_SIZE),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (_EXPERTS, _EXPERT_WIDTH, _WIDTH)),
        "ffn_down_exps": (_EXPERTS, _WIDTH, _EXPERT_WIDTH),
    }
    for layer in range(_LAYERS):
        for name, size in gains.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(size, np.float32))
        router = random.normal(0, _WIDTH**-0.5, (_EXPERTS, _WIDTH)).astype(np.float32)
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        for name, shape in matrices.items():
            add_matrix(f"blk.{layer}.{name}", *shape)
