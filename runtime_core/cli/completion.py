"""Completes a model's name in the shell."""

import glob
import logging
import os
import re

import runtime_core

_NEEDS_NO_QUOTES = re.compile(r"[\w./:@+-]+")  # bash inserts a completion as it is


def complete_model(incomplete: str) -> list[str]:
    """The names from `list` that begin so. The shell offers files only if there is none, so they are added here."""
    if incomplete.startswith((".", "/", "~")):
        return []
    logging.disable()  # a warning would land in the middle of the line that is being typed
    try:
        names = [model["name"] for model in runtime_core.list_models()["models"]]
    except runtime_core.Error:  # the command itself will report it
        return []
    finally:
        logging.disable(logging.NOTSET)
    if names := [name for name in names if name.startswith(incomplete)]:
        names += [path for path in glob.glob(glob.escape(incomplete) + "*") if _may_be_a_model(path)]
    return list(filter(_NEEDS_NO_QUOTES.fullmatch, names))


def _may_be_a_model(path: str) -> bool:
    return path.endswith(".gguf") or os.path.isdir(path)
