"""Writes random weights in the shape of Qwen3-30B-A3B: 128 experts, of which 8 are active, in 12 of its 48 layers."""

import dataclasses
import sys
from pathlib import Path

from benchmarks.prepare import add_vocabulary, vocabulary_size
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES


def random_model(path: Path, *, vocabulary_of: Path) -> Path:
    """Return the file, first writing it if need be, with the tokenizer of another GGUF file."""
    if path.exists():
        return path
    print(f"making {path.name}", file=sys.stderr)
    shape = dataclasses.replace(SHAPES["30B-A3B"], layers=12, vocab_size=vocabulary_size(vocabulary_of))
    unfinished = path.with_suffix(".part")
    write_random_model(unfinished, shape, "Q4_K", lambda writer: add_vocabulary(writer, vocabulary_of))
    return unfinished.rename(path)
