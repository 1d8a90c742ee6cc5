"""`pull`, `list` and `rm`: the models on this machine."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Json
from runtime_core.errors import format_bytes


def pull(
    model: Annotated[str, Argument(help="owner/name, owner/name:Q4_K_M, or an address on the hub.")],
    as_json: Json = False,
) -> None:
    """Download or update a model or an adapter, so that it runs with no network.

    runtime-core pull HuggingFaceTB/SmolLM2-135M-Instruct
    """
    entry = runtime_core.pull_model(model)
    if as_json:
        return terminal.write_json(entry)
    terminal.write(f"{entry['name']} is ready ({format_bytes(entry['bytes'])})\n")


def list_models(as_json: Json = False) -> None:
    """List the downloaded models, with those of Ollama, LM Studio and llama.cpp.

    runtime-core list
    """
    report = runtime_core.list_models()
    if as_json:
        return terminal.write_json(report)
    if not report["models"]:
        return terminal.note("No model is downloaded yet. Try: runtime-core pull HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = [("NAME", "SOURCE", "FORMAT", "SIZE", "MODIFIED", "")]
    for model in report["models"]:
        size, day = format_bytes(model["bytes"]), (model["modified"] or "-")[:10]
        rows.append((model["name"], model["source"], model["format"], size, day, model["problem"] or ""))
    terminal.write_table(rows)


def remove(
    models: Annotated[list[str], Argument(help="owner/name:TAG for one model, or owner/name for all its files.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first. A script must give this.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Remove downloaded models from the hub's cache.

    runtime-core rm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    if not (yes or dry_run):
        plan = runtime_core.remove_models(*models, dry_run=True)
        _confirm(f"{', '.join(plan['models'])} ({format_bytes(plan['bytes'])})")
    report = runtime_core.remove_models(*models, dry_run=dry_run)
    if as_json:
        return terminal.write_json(report)
    removed, freed = ("would remove", "would free") if dry_run else ("removed", "freed")
    terminal.write("".join(f"{removed} {name}\n" for name in report["models"]))
    terminal.write(f"{freed} {format_bytes(report['bytes'])}\n")


def _confirm(what: str) -> None:
    """Piped input is never read, since a shell loop may be feeding it to something else."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise runtime_core.Error(f"this would remove {what}, and there is no terminal to ask on", remedy="add --yes")
    print(f"Remove {what}? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        terminal.note("Nothing was removed.")
        raise typer.Exit(1)
