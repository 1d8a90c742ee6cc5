"""Reads the environment variables of llama.cpp's CANN backend. They set defaults, which backend options overrule."""

import os

from runtime_core.errors import OptionError

_POOLS = {"vmm": "vmm", "prio": "priority", "leg": "buffer"}
_TRUE = {"on", "1", "yes", "y", "enable", "true"}


def pool() -> str | None:
    """The pool strategy that the variables select, or None if they select none."""
    if name := _read("GGML_CANN_MEM_POOL"):
        if name not in _POOLS:
            raise OptionError(f"GGML_CANN_MEM_POOL is {name!r:.60}", remedy=f"choose from: {', '.join(_POOLS)}")
        return _POOLS[name]
    if _read("GGML_CANN_DISABLE_VMM_POOL") in _TRUE:
        return "priority" if _read("GGML_CANN_ENABLE_BUF_PRIO_POOL") in _TRUE else "buffer"
    return None


def graph_cache_entries() -> int | None:
    if not (text := _read("GGML_CANN_GRAPH_CACHE_CAPACITY")):
        return None
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise OptionError(f"GGML_CANN_GRAPH_CACHE_CAPACITY is {text!r:.60}", remedy="give a whole number of at least 1")
    return int(text)


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
