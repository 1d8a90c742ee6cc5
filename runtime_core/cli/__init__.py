"""The `runtime-core` command, which is built on the public API."""

import os
import sys
from collections.abc import Callable

import typer
from typer.core import TyperCommand

import runtime_core
from runtime_core.cli import bench, chat, check, embed, models, perplexity, reports, run, serve, terminal
from runtime_core.cli.command import ModelCommand, ServeCommand
from runtime_core.cli.options import start_logging

_HELP = """Run language models on whatever hardware this machine has.

runtime-core run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
runtime-core chat HuggingFaceTB/SmolLM2-135M-Instruct
runtime-core serve HuggingFaceTB/SmolLM2-135M-Instruct --open
"""
_COMMANDS: dict[str, tuple[Callable[..., None], type[TyperCommand]]] = {  # in the order of the help
    "run": (run.run, ModelCommand),
    "chat": (chat.chat, ModelCommand),
    "serve": (serve.serve, ServeCommand),
    "pull": (models.pull, ModelCommand),
    "list": (models.list_models, TyperCommand),
    "ls": (models.list_models, TyperCommand),  # Ollama's short form, which the help leaves out
    "rm": (models.remove, TyperCommand),
    "embed": (embed.embed, ModelCommand),
    "inspect": (reports.inspect, ModelCommand),
    "tokenize": (reports.tokenize, ModelCommand),
    "perplexity": (perplexity.perplexity, ModelCommand),
    "bench": (bench.bench, ModelCommand),
    "devices": (reports.devices, TyperCommand),
    "check": (check.check, TyperCommand),
    "cache": (reports.cache, TyperCommand),
}


def _program(only: str | None = None) -> typer.Typer:
    """Build the program, with `only` one command if it has that. Typer takes time over each command's flags."""
    program = typer.Typer(
        help=_HELP, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    program.callback(invoke_without_command=True)(_before_any_command)
    for name in [only] if only in _COMMANDS else _COMMANDS:
        function, kind = _COMMANDS[name]
        program.command(name, cls=kind, hidden=name == "ls")(terminal.with_clean_output(function))
    return program


def _before_any_command(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        print(runtime_core.__version__)
        raise typer.Exit


app = _program()


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status.

    An expected failure prints one line on standard error, and has the status 1, or 2 for wrong usage.
    """
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    start_logging(0)
    try:
        status = _program(only=arguments[0])(arguments, prog_name="runtime-core", standalone_mode=False)
        sys.stdout.flush()
    except runtime_core.Error as error:
        return _fail(error, 1)
    except typer.TyperException as error:
        return _fail(runtime_core.Error(error.format_message().rstrip("."), remedy="see --help"), error.exit_code)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status if isinstance(status, int) else 0


def _fail(error: runtime_core.Error, status: int) -> int:
    print(f"error: {error}", file=sys.stderr)
    return status
