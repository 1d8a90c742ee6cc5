"""Writes a dense Qwen3.5 with random weights, in F16."""

import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.prepare import add_vocabulary, finish_file

_HEADS, _KV_HEADS, _HEAD_SIZE, _DELTA_SIZE, _TAPS, _INTERVAL = 8, 2, 256, 128, 4, 4


class Shape(NamedTuple):
    layers: int
    width: int
    delta_heads: int
    vocab_size: int  # at least; the embedding is also the head
    mtp_layers: int


TWO_BILLION = Shape(layers=24, width=2048, delta_heads=16, vocab_size=248_320, mtp_layers=0)
SMALL = Shape(layers=4, width=128, delta_heads=2, vocab_size=0, mtp_layers=1)


def random_model(path: Path, shape: Shape, *, vocabulary_of: Path) -> Path:
    """Return the file, first writing it if need be, with the tokenizer of another GGUF file."""
    if path.exists():
        return path
    print(f"making {path.name}", file=sys.stderr)
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "qwen35")
    _add_settings(writer, shape)
    vocab_size = add_vocabulary(writer, vocabulary_of, shape.vocab_size)
    writer.add_tensor("token_embd.weight", _matrix("token_embd", vocab_size, shape.width) * 2)
    writer.add_tensor("output_norm.weight", np.ones(shape.width, np.float32))
    for layer in range(shape.layers + shape.mtp_layers):
        for name, values in _layer(shape, layer).items():
            writer.add_tensor(f"blk.{layer}.{name}", values)
    finish_file(writer)
    _matrix.cache_clear()
    return unfinished.rename(path)


def _add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers + shape.mtp_layers)
    if shape.mtp_layers:
        writer.add_nextn_predict_layers(shape.mtp_layers)
    writer.add_context_length(262_144)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(3 * shape.width)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_key_length(_HEAD_SIZE)
    writer.add_value_length(_HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(_HEAD_SIZE // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(_INTERVAL)
    writer.add_ssm_conv_kernel(_TAPS)
    writer.add_ssm_state_size(_DELTA_SIZE)
    writer.add_ssm_group_count(shape.delta_heads)
    writer.add_ssm_time_step_rank(shape.delta_heads)
    writer.add_ssm_inner_size(shape.delta_heads * _DELTA_SIZE)


def _layer(shape: Shape, layer: int) -> dict[str, NDArray[np.floating]]:
    width, heads, values = shape.width, shape.delta_heads, shape.delta_heads * _DELTA_SIZE
    gains = {"attn_norm": width, "post_attention_norm": width}
    matrices = {"ffn_gate": (3 * width, width), "ffn_up": (3 * width, width), "ffn_down": (width, 3 * width)}
    others = {}
    if layer >= shape.layers:
        gains |= dict.fromkeys(("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"), width)
        matrices["nextn.eh_proj"] = (width, 2 * width)
    if layer >= shape.layers or (layer + 1) % _INTERVAL == 0:
        gains |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), _HEAD_SIZE)
        matrices |= {"attn_q": (2 * _HEADS * _HEAD_SIZE, width), "attn_output": (width, _HEADS * _HEAD_SIZE)}
        matrices |= dict.fromkeys(("attn_k", "attn_v"), (_KV_HEADS * _HEAD_SIZE, width))
    else:
        gains["ssm_norm"] = _DELTA_SIZE
        matrices |= {"attn_qkv": (3 * values, width), "attn_gate": (values, width), "ssm_out": (width, values)}
        matrices |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (heads, width))
        others["ssm_conv1d.weight"] = _matrix("ssm_conv1d", 3 * values, _TAPS).astype(np.float32)
        others |= {"ssm_a": np.full(heads, -1, np.float32), "ssm_dt.bias": np.full(heads, -4, np.float32)}
    return {
        **{f"{name}.weight": np.ones(size, np.float32) for name, size in gains.items()},
        **{f"{name}.weight": _matrix(name, *size) for name, size in matrices.items()},
        **others,
    }


@cache
def _matrix(name: str, rows: int, columns: int) -> NDArray[np.float16]:
    """Every layer gets the same values, which is quick, and still has its own pages in the file."""
    values = np.random.default_rng(list(name.encode())).standard_normal((rows, columns), np.float32)
    values *= columns**-0.5
    return values.astype(np.float16)
