"""Writes a dense Qwen3.5 with random weights, in F16. Its logits are compared, so its layers have their full effect."""

import dataclasses
import sys
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.prepare import add_vocabulary, finish_file
from benchmarks.shapes import VECTOR_VALUES, Shape, kind_of


def _shape(*, width: int, delta_heads: int, **sizes: int) -> Shape:
    heads = {"heads": 8, "kv_heads": 2, "delta_key_heads": delta_heads, "delta_value_heads": delta_heads}
    return Shape(width=width, hidden_width=3 * width, head_size=256, tied=True, **heads, **sizes)


TWO_BILLION = _shape(layers=24, width=2048, delta_heads=16, vocab_size=248_320)
SMALL = _shape(layers=4, width=128, delta_heads=2, vocab_size=0, mtp_layers=1)


def random_model(path: Path, shape: Shape, *, vocabulary_of: Path) -> Path:
    """Return the file, first writing it if need be, with the tokenizer of another GGUF file, padded to the shape's."""
    if path.exists():
        return path
    print(f"making {path.name}", file=sys.stderr)
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, shape.architecture)
    shape.add_settings(writer)
    shape = dataclasses.replace(shape, vocab_size=add_vocabulary(writer, vocabulary_of, shape.vocab_size))
    for name, size in shape.tensors().items():
        writer.add_tensor(name, _values(kind_of(name), size))
    finish_file(writer)
    _values.cache_clear()
    return unfinished.rename(path)


@cache
def _values(kind: str, size: tuple[int, ...]) -> NDArray[np.floating]:
    """Every layer gets the same values, which is quick, and still has its own pages in the file."""
    if len(size) == 1:
        return np.full(size, VECTOR_VALUES.get(kind, 1), np.float32)
    values = np.random.default_rng(list(kind.encode())).standard_normal(size, np.float32)
    values *= size[1] ** -0.5
    values = values.astype(np.float16)
    return values * 2 if kind == "token_embd" else values.astype(np.float32) if kind == "ssm_conv1d" else values
