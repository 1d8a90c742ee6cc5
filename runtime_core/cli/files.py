"""Reads the user's text in one way, from a file or a pipe, and writes files that are never left half done."""

import contextlib
import io
import json
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from runtime_core import Error, PromptError

_MAX_TEXT_BYTES = 2**30


def read_file(path: str | Path) -> str:
    """Return the text of a file, or of standard input for "-". It may be UTF-8, UTF-16 or UTF-32."""
    is_piped = str(path) == "-"
    name = "standard input" if is_piped else path
    if is_piped and sys.stdin is None:
        raise PromptError("standard input is closed", remedy="give the text with -p TEXT or -f FILE")
    content = bytearray()
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if is_piped else open(os.path.expanduser(path), "rb") as file:
            while piece := file.read(2**20):
                content += piece
                if len(content) > _MAX_TEXT_BYTES:
                    raise PromptError(f"{name} has over {_MAX_TEXT_BYTES:,} bytes", remedy="give a part of it")
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except OSError as error:
        raise PromptError(f"cannot read {name}: {error.strerror}", remedy="check the path") from error
    except UnicodeDecodeError as error:
        raise PromptError(f"{name} is not text at byte {error.start}", remedy="save it as UTF-8") from error


def decode_piped_lines() -> None:
    """Make `input` decode a pipe as `read_file` would. This waits only for the first bytes."""
    stream = sys.stdin
    if isinstance(stream, io.TextIOWrapper) and isinstance(stream.buffer, io.BufferedReader) and not stream.isatty():
        stream.reconfigure(encoding=json.detect_encoding(stream.buffer.peek(4)), errors="strict", newline=None)


def is_text_piped() -> bool:
    """Whether standard input has text, or is a pipe that may still bring some. Nothing is read from it."""
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        is_pipe = stat.S_ISFIFO(status.st_mode)
        if sys.platform == "win32" or not (is_pipe or stat.S_ISSOCK(status.st_mode)):
            return is_pipe
        import fcntl
        import select
        import termios

        if not select.select([descriptor], [], [], 0)[0]:
            return is_pipe  # an idle socket is only how some programs start their children
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))  # nothing waits in one that has ended
    except (AttributeError, OSError, ValueError):  # it is closed, or is no file at all
        return False


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the path's place once it is whole. Only its owner can read a `private` one."""
    path = Path(os.path.expanduser(path))
    if os.path.lexists(path) and not os.path.isfile(path):
        raise Error(f"{path} is not a regular file", remedy="give a file's name")
    target = Path(os.path.realpath(path))
    unfinished = target.with_name(f"{target.name}.{os.urandom(4).hex()}.part")
    mode = 0o600 if private else 0o666
    try:
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", remedy="check the path and the free space") from error
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
