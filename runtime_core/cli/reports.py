"""`devices`, `inspect`, `tokenize` and `cache`: the commands that load no weights."""

from typing import Annotated, Any

from typer import Option

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Json, Model, Text, TextFile, cpu_moe_of
from runtime_core.errors import format_bytes


def devices(as_json: Json = False) -> None:
    """List every plugin and device, and say which one `auto` takes.

    runtime-core devices
    """
    report = runtime_core.devices()
    if as_json:
        return terminal.write_json(report)
    rows: list[tuple[str, ...]] = [("DEVICE", "NAME", "KIND", "FREE MEMORY", "STATUS")]
    for plugin in report["plugins"]:
        if plugin["problem"]:
            rows.append((plugin["name"], plugin["distribution"], "-", "-", f"unavailable: {plugin['problem']}"))
        for device in plugin["devices"]:
            memory = f"{format_bytes(device['free_bytes'])} of {format_bytes(device['total_bytes'])}"
            rows.append((device["device"], device["name"], device["kind"], memory, device["status"]))
    terminal.write_table(rows)
    if report["advice"]:
        terminal.write(f"\nNote: {report['advice']}\n")


def inspect(
    model: Model,
    device: Annotated[str | None, Option(help="Ask whether it fits here, instead of in the host's memory.")] = None,
    ctx_size: Annotated[int | None, Option("--ctx-size", "-c", help="Ask whether it fits with this context.")] = None,
    quantize: Annotated[str | None, Option(help="Ask whether it fits if quantised so.", metavar="q8_0|q4_0")] = None,
    cpu_moe: Annotated[bool, Option("--cpu-moe", help="Ask whether it fits with its experts on the CPU.")] = False,
    n_cpu_moe: Annotated[int | None, Option(min=0, help="The same, for the first layers' experts.")] = None,
    kv_type: Annotated[str | None, Option(help="Ask whether it fits with KV in this type.", metavar="TYPE")] = None,
    as_json: Json = False,
) -> None:
    """Show a model's architecture and types, and whether it fits, from its headers.

    runtime-core inspect model.gguf --ctx-size 32768
    """
    report = runtime_core.inspect(
        model,
        device=device,
        ctx_size=ctx_size or None,
        quantize=quantize,
        cpu_moe=cpu_moe_of(cpu_moe, n_cpu_moe),
        kv_type=kv_type,
    )
    if as_json:
        return terminal.write_json(report)
    terminal.write_table((name, _readable(name, value)) for name, value in report.items() if value is not None)


def tokenize(model: Model, prompt: Text = None, file: TextFile = None) -> None:
    """Print a text's token ids as a JSON list, with no BOS added.

    runtime-core tokenize model.gguf -p "Hello"
    """
    tokenizer = runtime_core.Tokenizer(model)
    terminal.write_json(tokenizer.encode(terminal.read_text(prompt, file)))


def cache(clear: Annotated[bool, Option("--clear", help="Remove them all.")] = False, as_json: Json = False) -> None:
    """Show or clear the compiled models that are kept on disk.

    runtime-core cache --clear
    """
    if clear:
        runtime_core.clear_cache()
    report = runtime_core.cache_info()
    if as_json:
        return terminal.write_json(report)
    if rows := [(entry["backend"], format_bytes(entry["bytes"]), entry["last_used"]) for entry in report["entries"]]:
        terminal.write_table([("BACKEND", "SIZE", "LAST USED"), *rows])
    terminal.write(f"{format_bytes(report['bytes'])} of {format_bytes(report['max_bytes'])} in {report['folder']}\n")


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
