"""The prompts of the drafts benchmark, and a draft model whose guesses are wrong."""

import shutil
from pathlib import Path

import gguf
import numpy as np

_LETTER = (
    "Dear Ms Parker, thank you for you're letter of the third of May. We have checked the order and found that two of "
    "the boxs were sent to the wrong adress. New ones leave our store on Monday and should reach you by the end of "
    "the week. We are sorry for the trouble, and we will not charge you for the delivery. Please write again if "
    "anything else is missing."
)
PROMPTS = {
    "Prose": ["Explain why the seasons change.", "Describe a morning in a small harbour town."],
    "Code": ["Write a binary search in Python.", "Write a C function that reverses a linked list."],
    "Editing": [f"Repeat this text with its spelling corrected, and change nothing else:\n\n{_LETTER}"],
}


def useless(source: Path) -> Path:
    """Copy a draft model with its embedding's rows shuffled. It is as confident and as slow, but guesses wrongly."""
    path = source.with_stem(f"{source.stem}-useless")
    if not path.exists():
        copy = shutil.copy(source, path.with_suffix(".part"))
        rows = next(each.data for each in gguf.GGUFReader(copy, "r+").tensors if each.name == "token_embd.weight")
        rows[:] = np.random.default_rng(0).permutation(rows)
        copy.rename(path)
    return path
