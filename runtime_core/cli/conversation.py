"""A chat's messages, and the file that they are saved in."""

import base64
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtime_core import Error, PromptError
from runtime_core.cli import files
from runtime_core.cli.answer import first_messages, user_message

_FORMAT = "runtime-core conversation"
_VERSION = 1
_MAX_BYTES = 2**28


@dataclass(frozen=True)
class Turn:
    question: str
    images: list[bytes]
    answer: str | None = None  # None if it failed, or was stopped before it began

    def messages(self) -> list[dict[str, Any]]:
        answers = [] if self.answer is None else [{"role": "assistant", "content": self.answer}]
        return [user_message(self.question, self.images), *answers]


@dataclass
class Conversation:
    """Only its last turn may lack an answer."""

    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    own_files: set[str] = field(default_factory=set)  # that it was loaded from or saved to

    def messages(self, start: int = 0) -> list[dict[str, Any]]:
        """Return the system message and the turns from `start` on, as `LLM` takes them."""
        return [*first_messages(self.system), *(message for turn in self.turns[start:] for message in turn.messages())]

    def save(self, path: Path) -> None:
        """Write the file, readable by its owner alone. Only an earlier state of this conversation is overwritten."""
        path = Path(os.path.expanduser(path))
        if os.path.isfile(path) and os.path.getsize(path) and os.path.realpath(path) not in self.own_files:
            raise Error(f"{path} exists, and is not this conversation", remedy="give another name")
        turns = [vars(turn) | {"images": [base64.b64encode(x).decode() for x in turn.images]} for turn in self.turns]
        document = {"format": _FORMAT, "version": _VERSION, "system": self.system, "turns": turns}
        # A lone surrogate becomes JSON's own escape for it.
        content = json.dumps(document, ensure_ascii=False, indent=1).encode(errors="backslashreplace") + b"\n"
        if len(content) > _MAX_BYTES:
            raise Error(f"the conversation takes over {_MAX_BYTES:,} bytes", remedy="show the model smaller pictures")
        with files.replacing(path, private=True) as file:
            file.write(content)
        self.own_files.add(os.path.realpath(path))

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        path = Path(os.path.expanduser(path))
        if not os.path.isfile(path):
            raise PromptError(f"there is no file {path}", remedy="check the path")
        try:
            if os.path.getsize(path) > _MAX_BYTES:
                raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
            conversation = _conversation(json.loads(files.read_file(os.path.abspath(path))))
        except (ValueError, RecursionError) as error:
            raise PromptError(f"cannot load {path} ({error})", remedy="give a file that /save wrote") from error
        conversation.own_files.add(os.path.realpath(path))
        return conversation


def _conversation(document: object) -> Conversation:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError("it is not a saved conversation")
    if (version := document.get("version")) != _VERSION:
        raise ValueError(f"its format has version {version!r:.20}, and this release reads version {_VERSION}")
    match document:
        case {"system": str() | None as system, "turns": list(saved)}:
            turns = [_turn(turn, number, is_last=number == len(saved)) for number, turn in enumerate(saved, 1)]
            return Conversation(system, turns)
    raise ValueError("its system message or its turns are damaged")


def _turn(saved: object, number: int, *, is_last: bool) -> Turn:
    match saved:
        case {"question": str(question), "images": list(images), "answer": str() | None as answer}:
            if (is_last or answer is not None) and all(isinstance(image, str) for image in images):
                return Turn(question, [base64.b64decode(image, validate=True) for image in images], answer)
    raise ValueError(f"turn {number} is damaged")
