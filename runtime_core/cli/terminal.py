"""The commands' input and output. Text from a user or a model is never interpreted as markup or terminal escapes."""

import contextlib
import ctypes
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

import typer

from runtime_core import Error
from runtime_core.cli import files

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_output: ContextVar[TextIO] = ContextVar("output")


def read_text(text: str | None, file: Path | None) -> str:
    """Return `text`, the file's text, or both with a blank line between. With neither, read piped standard input."""
    if file is None:
        if text is not None:
            mention_unused_input()
            return text
        if sys.stdin is None or sys.stdin.isatty():
            raise typer.BadParameter("give the text with -p TEXT or -f FILE")
    read = files.read_file(file or "-")
    return read if text is None else f"{text}\n\n{read}"


def mention_unused_input() -> None:
    """Piped text is left unread beside a prompt, since it may be the rest of the lines of a shell's loop."""
    if files.is_text_piped():
        note("note: standard input is not used beside a prompt; add -f - to include it, or </dev/null to hide this")


def with_clean_output(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that only `write` reaches standard output. What plugins print goes to standard error."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        if sys.stdout is None:
            raise Error("standard output is closed", remedy="send it to a file or to /dev/null")
        with contextlib.ExitStack() as stack:
            _output.set(sys.stdout)
            if not sys.stdout.isatty():  # a terminal shows both streams anyway, and line editing needs the real one
                if sys.stdout is sys.__stdout__:
                    _output.set(stack.enter_context(_moved_descriptor()))
                stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            command(**arguments)

    return guarded


@contextlib.contextmanager
def _moved_descriptor() -> Iterator[TextIO]:
    """Point descriptor 1 at standard error, for native code that prints, and yield the real standard output."""
    output = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    try:
        yield output
    finally:
        with contextlib.suppress(OSError, TypeError):
            ctypes.CDLL(None).fflush(None)  # or C's buffer would reach the real output at exit
        os.dup2(output.fileno(), 1)
        with contextlib.suppress(OSError):  # `write` has reported it
            output.close()


def is_terminal() -> bool:
    """Whether `write` reaches a terminal."""
    return _output.get().isatty()


def write(text: str) -> None:
    """Write to standard output. On a terminal, control characters are shown as escapes."""
    output = _output.get()
    if output.isatty():
        text = escaped(text)
    encoding = output.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=output, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write the output: {error.strerror}", remedy="send it elsewhere") from error


def write_json(document: object) -> None:
    write(json.dumps(document) + "\n")


def write_table(rows: Iterable[Iterable[object]]) -> None:
    """Write rows in columns that are aligned with spaces. Lines never wrap, so that a path can be copied."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    write("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells))


def note(text: str) -> None:
    print(escaped(text), file=sys.stderr)


def write_aside(text: str) -> None:
    """Write to standard error with no line break, dimmed on a terminal."""
    text = escaped(text)
    if sys.stderr is None:  # `print` would turn to standard output
        return
    if os.name != "nt" and sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = f"\x1b[2m{text}\x1b[22m"
    print(text, end="", file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    """Show control characters as escapes, but for tabs and line breaks."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else repr(match[0])[1:-1], text)
