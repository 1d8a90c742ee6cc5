"""The flags --lora and --lora-scaled, which take llama.cpp's spellings and a name besides."""

import os
from pathlib import Path
from typing import NamedTuple

import typer


class Adapter(NamedTuple):
    name: str
    source: str
    scale: float
    is_named: bool  # by the user. `serve` applies such an adapter only when a request asks for it


def parse_adapters(plain: list[str], scaled: list[str]) -> list[Adapter]:
    adapters = [_adapter(entry, 1.0) for text in plain for entry in _entries(text, path=text)]
    for entry in (entry for text in scaled for entry in _entries(text, path=text.rpartition(":")[0])):
        source, _, scale = entry.rpartition(":")
        try:
            adapters.append(_adapter(source, float(scale)))
        except ValueError:
            raise typer.BadParameter(f"it takes PATH:SCALE, not {entry!r:.100}", param_hint="--lora-scaled") from None
    names = [adapter.name for adapter in adapters]
    for name in (name for name in names if names.count(name) > 1):
        raise typer.BadParameter(f"two adapters are named {name!r:.100}; write NAME=PATH", param_hint="--lora")
    return adapters


def _entries(text: str, *, path: str) -> list[str]:
    """Commas separate several adapters, unless they are part of a path that exists."""
    return [text] if os.path.exists(path) or os.path.exists(path.partition("=")[2]) else text.split(",")


def _adapter(text: str, scale: float) -> Adapter:
    name, _, source = text.partition("=")
    if name and source and not (os.path.exists(text) or "?" in name):  # the query of an address may hold =
        return Adapter(name, source, scale, is_named=True)
    name = Path(os.path.abspath(text)).name.removesuffix(".gguf") if os.path.exists(text) else text
    return Adapter(name, text, scale, is_named=False)
