"""The `runtime-core` command, which is built on the public API."""

import os
import sys

import typer

import runtime_core
from runtime_core.cli import bench, chat, check, embed, reports, run, serve, terminal

app = typer.Typer(
    help="Run language models on whatever hardware this machine has.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(run.run, chat.chat, embed.embed, serve.serve, bench.bench, check.check),
    *(reports.devices, reports.inspect, reports.tokenize, reports.cache),
):
    app.command()(terminal.with_clean_output(command))


@app.callback(invoke_without_command=True)
def _before_any_command(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        print(runtime_core.__version__)
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status.

    An expected failure prints one line on standard error, and has the status 1, or 2 for wrong usage.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = app(arguments or ["--help"], prog_name="runtime-core", standalone_mode=False)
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
