"""Reads the user's messages. A terminal gets line editing, and a history that lasts between runs."""

import contextlib
import json
import sys
from pathlib import Path

from runtime_core import Error, PromptError
from runtime_core.cli import files, terminal

_VERSION = 1
_MAX_ENTRIES = 1000
_MAX_ENTRY_CHARACTERS = 4000
_QUOTES = '"""'


class Editor:
    def __init__(self, *, keeps_history: bool) -> None:
        if sys.stdin is None:
            raise PromptError("standard input is closed", remedy="chat in a terminal, or pipe the messages in")
        self.is_interactive = sys.stdin.isatty()
        self._history: Path | None = None
        self._has_begun = False
        if self.is_interactive:
            with contextlib.suppress(ImportError):  # Windows' console edits lines itself
                self._start_editing(keeps_history)

    def read(self) -> str | None:
        """Read the next message. Return None at the end of input, and an empty string after Ctrl-C."""
        first, further = ("> ", ". ") if self.is_interactive else ("", "")
        if not self._has_begun:
            files.decode_piped_lines()
            self._has_begun = True
        try:
            text = input(first)
            if self.is_interactive and text.startswith(_QUOTES) and text.count(_QUOTES) == 1:
                while not text[3:].rstrip().endswith(_QUOTES):
                    text += "\n" + input(further)
                text = text.rstrip()[3:-3]
            else:
                while text.endswith("\\"):
                    text = f"{text[:-1]}\n{input(further)}"
        except (EOFError, KeyboardInterrupt) as ending:
            terminal.write("\n" if first else "")
            return None if isinstance(ending, EOFError) else ""
        except UnicodeDecodeError as error:
            if self.is_interactive:  # a slip of the keyboard must not end the conversation
                terminal.note(f"error: that line is not {error.encoding} text; type it again")
                return ""
            raise PromptError(f"standard input is not {error.encoding} text", remedy="send it as UTF-8") from error
        self._remember(text)
        return text

    def _start_editing(self, keeps_history: bool) -> None:
        import readline  # importing it is what gives `input` line editing

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        if keeps_history:
            import platformdirs

            self._history = platformdirs.user_state_path("runtime-core") / "history.json"
            try:
                for entry in _entries_in(self._history):
                    readline.add_history(entry)
            except (Error, OSError, ValueError, RecursionError) as error:
                self._give_up_history(error)

    def _remember(self, text: str) -> None:
        """The file is read again each time, so that chats in several terminals all add to it."""
        if not self._history or not text.strip() or len(text) > _MAX_ENTRY_CHARACTERS:
            return
        try:
            entries = [*(entry for entry in _entries_in(self._history) if entry != text), text]
            self._history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.replacing(self._history, private=True) as file:
                file.write(json.dumps({"version": _VERSION, "entries": entries[-_MAX_ENTRIES:]}).encode())
        except (Error, OSError, ValueError, RecursionError) as error:
            self._give_up_history(error)

    def _give_up_history(self, error: Exception) -> None:
        cause = error.cause if isinstance(error, Error) else error
        terminal.note(f"note: no history is kept in {self._history} ({cause}); remove it, or give --no-history")
        self._history = None


def _entries_in(path: Path) -> list[str]:
    if not path.exists():
        return []
    match json.loads(files.read_file(path)):
        case {"version": version, "entries": list(entries)} if version == _VERSION:
            return [entry for entry in entries[-_MAX_ENTRIES:] if isinstance(entry, str)]
    raise ValueError(f"it is not a history of version {_VERSION}")
