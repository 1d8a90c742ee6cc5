"""`devices`, `inspect` and `tokenize`: the commands that load no weights."""

from typing import Any

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Json, Model, Text, TextFile
from runtime_core.errors import format_bytes


def devices(as_json: Json = False) -> None:
    """List every plugin and device, and say which one `auto` takes."""
    report = runtime_core.devices()
    if as_json:
        return terminal.write_json(report)
    rows: list[tuple[str, ...]] = [("DEVICE", "NAME", "KIND", "FREE MEMORY", "STATUS")]
    for plugin in report["plugins"]:
        if plugin["problem"]:
            rows.append((plugin["name"], "-", "-", "-", f"unavailable: {plugin['problem']}"))
        for device in plugin["devices"]:
            memory = f"{format_bytes(device['free_bytes'])} of {format_bytes(device['total_bytes'])}"
            rows.append((device["device"], device["name"], device["kind"], memory, device["status"]))
    terminal.write_table(rows)
    if report["advice"]:
        terminal.write(f"\nNote: {report['advice']}\n")


def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's architecture, types and memory needs, from its headers."""
    report = runtime_core.inspect(model)
    if as_json:
        return terminal.write_json(report)
    terminal.write_table((name, _readable(name, value)) for name, value in report.items() if value is not None)


def tokenize(model: Model, prompt: Text = None, file: TextFile = None) -> None:
    """Print a text's token ids as a JSON list, with no BOS added."""
    tokenizer = runtime_core.Tokenizer(model)
    terminal.write_json(tokenizer.encode(terminal.read_text(prompt, file)))


def _readable(name: str, value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return format_bytes(value) if "bytes" in name else f"{value:,}"
        case float():
            return f"{value:.6g}"
        case dict():
            return ", ".join(f"{count} {kind}" for kind, count in value.items())
        case _:
            return str(value)
