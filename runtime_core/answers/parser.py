"""What the streaming parsers of all forms share."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable

from runtime_core.answers.forms import Layout
from runtime_core.answers.reply import Reply, ToolCall

State = Callable[[], "State | None"]

GAP = re.compile(r"[ \n]{0,4}")  # as in the grammar


class Parser:
    """A streaming parser of one answer, for a `ReplyReader`.

    It is a state machine. Each state is a method that consumes what it can of the held text, and returns the next
    state, or None to wait for more. It relies on the grammar to have made tool calls well formed.
    """

    _state: State

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._held = ""  # text that has arrived and is not yet consumed
        self._last = False  # whether the answer has ended
        self._piece = Reply()  # what the current `push` returns
        self._calls = 0
        self._name = ""  # of the function whose arguments are being read
        # The position within the JSON of a call's arguments.
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def has_called(self) -> bool:
        return self._calls > 0 and not self._name

    def push(self, text: str, *, last: bool = False) -> Reply:
        self._held += text
        self._last = last
        self._piece = Reply()
        while state := self._state():
            self._state = state
        return self._piece

    def _rest_as_content(self) -> None:
        self._piece.content += self._held
        self._held = ""

    def _begin_call(self, name: str) -> None:
        call_id = secrets.token_hex(5)[:9]  # the length that Mistral's templates insist on
        self._piece.tool_calls.append(ToolCall(index=self._calls, id=call_id, name=name))
        self._name = name
        self._calls += 1

    def _add_to_arguments(self, text: str, *, ends_call: bool = False) -> None:
        if calls := self._piece.tool_calls:
            calls[-1].arguments += text
        elif text:
            calls.append(ToolCall(index=self._calls - 1, arguments=text))
        if ends_call:
            self._name = ""

    def _take_json_arguments(self) -> bool:
        """Consume more of a call's JSON object, and return whether it has ended."""
        if not self._depth:
            self._held = self._held.lstrip()
        end = next((place + 1 for place, character in enumerate(self._held) if self._closes(character)), None)
        text = self._held[:end]
        self._held = self._held[len(text) :]
        self._add_to_arguments(text, ends_call=bool(end))
        return bool(end)

    def _closes(self, character: str) -> bool:
        """Advance by one character of the arguments, and return whether it closes their JSON object."""
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
            return False
        self._in_string = character == '"'
        self._depth += (character == "{") - (character == "}")
        return character == "}" and not self._depth

    def _begins_with(self, starts: Iterable[str]) -> bool | None:
        """Return whether the held text begins with one of `starts`, or None if more text is needed to tell."""
        text = GAP.sub("", self._held, count=1)
        if text.startswith("{"):  # JSON may have any white space
            text, starts = _compact(text), list(map(_compact, starts))
        if text.startswith(tuple(starts)):
            return True
        return None if not self._last and any(start.startswith(text) for start in starts) else False

    def _take_until(self, *marks: str) -> tuple[str, str]:
        """Consume the text before the first of the `marks`, and that mark. The mark is empty if none has come yet.

        White space that may turn out to precede a mark is held back, so that the caller can strip it.
        """
        if not (found := re.search("|".join(map(re.escape, marks)), self._held)):
            return self._take_all_but_a_start_of(marks), ""
        text, self._held = self._held[: found.start()], self._held[found.end() :]
        return text, found[0]

    def _take_all_but_a_start_of(self, marks: Collection[str]) -> str:
        """Consume the text that cannot be part of one of the `marks`, or of the whitespace around it."""
        text = self._held
        if text.rstrip(" \n").endswith(tuple(marks)):
            text = text.rstrip(" \n")
        begun = max(size for mark in marks for size in range(len(mark) + 1) if text.endswith(mark[:size]))
        safe = self._held if self._last else text[: len(text) - begun].rstrip()
        self._held = self._held[len(safe) :]
        return safe


def _compact(text: str) -> str:
    """The start of some JSON, without the white space outside its strings."""
    return "".join(re.findall(r'"[^"]*"?|\S', text))
