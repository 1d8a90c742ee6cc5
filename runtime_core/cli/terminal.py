"""Text in and out. What a user or a model wrote is never read as markup or as terminal commands."""

import codecs
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import typer

from runtime_core import PromptError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_text(text: str | None, file: Path | None) -> str:
    """The text given, the file's, or both with a blank line between; with neither, piped standard input."""
    if file is None:
        if text is not None:
            return text
        if sys.stdin is None or sys.stdin.isatty():
            raise typer.BadParameter("give the text with -p TEXT or -f FILE")
        file = Path("-")
    try:
        content = sys.stdin.buffer.read() if str(file) == "-" else file.expanduser().read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        read = content.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise PromptError(f"cannot read {file}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise PromptError(f"{file} is not text at byte {error.start}; save it as UTF-8") from error
    return read if text is None else f"{text}\n\n{read}"


def write(text: str) -> None:
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda match: "" if match[0] == "\r" else repr(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def write_json(document: object) -> None:
    print(json.dumps(document))


def write_table(rows: Iterable[Iterable[object]]) -> None:
    """Aligned with spaces and never wrapped, so that a path or a reason can be copied."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    write("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells))


def note(text: str) -> None:
    print(text, file=sys.stderr)
