"""Parses an answer's text, as it arrives, into thinking, content and tool calls."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from runtime_core.answers.forms import Layout, pieces_of
from runtime_core.answers.schemas import TYPES
from runtime_core.answers.tagged import UNLISTED, as_json

_GAP = re.compile(r"[ \n]{0,4}")  # as in the grammar


@dataclass(kw_only=True)
class ToolCall:
    """A call of a function, or in a stream the next piece of one."""

    index: int
    id: str = ""  # in a stream, only a call's first piece has the id and the name
    name: str = ""
    arguments: str = ""  # JSON text


@dataclass(kw_only=True)
class Reply:
    """An assistant's message, or in a stream the next piece of one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def joined(cls, pieces: Iterable["Reply"]) -> "Reply":
        whole = cls()
        for piece in pieces:
            whole.content += piece.content
            whole.reasoning += piece.reasoning
            for call in piece.tool_calls:
                if call.name:
                    whole.tool_calls.append(ToolCall(index=call.index, id=call.id, name=call.name))
                whole.tool_calls[call.index].arguments += call.arguments
        return whole

    def as_message(self) -> dict[str, Any]:
        """The reply in OpenAI's form. A conversation may also hold the reply itself."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


class ReplyReader:
    """A streaming parser of one answer. However the text is cut into pieces, they join to the same reply.

    It is a state machine. Each state is a method that consumes what it can of the held text, and returns the next
    state, or None to wait for more. It relies on the grammar to have made tool calls well formed.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._held = ""  # text that has arrived and is not yet consumed
        self._last = False  # whether the answer has ended
        self._piece = Reply()  # what the current `push` returns
        form = layout.form
        # Before tags, a head may end with the name, which could be the start of a longer name.
        after = f"(?={re.escape(form.tags.before_key)}|{re.escape(form.tail)})" if form.tags else ""
        heads = {head: name for name in layout.names for head in form.heads_of(name)}
        patterns = (r"\s*".join(map(re.escape, pieces_of(head))) for head in heads)
        self._any_head = "|".join(f"({pattern}{after})" for pattern in patterns)
        self._names = list(heads.values())  # of the function for each group in that expression
        gap = _GAP.pattern if form.lead else "\n?"
        self._trigger = "|".join(f"{re.escape(marker)}{gap}(?={re.escape(lead)})" for marker, lead in layout.triggers)
        self._marks = {marker or lead for marker, lead in layout.triggers}
        self._state: _State = self._thought_start if layout.in_thought else self._start
        self._calls = 0
        self._name = ""  # of the function whose arguments are being read
        self._separator = ""  # what precedes the next tagged argument in the JSON
        # The position within the JSON of a call's arguments.
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def has_called(self) -> bool:
        """Whether the answer has a tool call, and is not in the middle of one."""
        return self._calls > 0 and not self._name

    def push(self, text: str, *, last: bool = False) -> Reply:
        """Take the next text, and return as much of the reply as is now certain."""
        self._held += text
        self._last = last
        self._piece = Reply()
        while state := self._state():
            self._state = state
        return self._piece

    def _start(self) -> "_State | None":
        opening = self._layout.tags[0]
        found = self._begins_with([opening])
        if found is None:
            return None
        if not found:
            return self._answer_start
        self._held = self._held.partition(opening)[2]
        return self._thought_start

    def _thought_start(self) -> "_State | None":
        self._held = self._held.lstrip()
        return self._thought if self._held else None

    def _thought(self) -> "_State | None":
        text, closed = self._take_until(self._layout.tags[1])
        self._piece.reasoning += text
        return self._after_thought if closed else None

    def _after_thought(self) -> "_State | None":
        if (found := self._begins_with(self._layout.bare_starts)) is None or not self._held.strip():
            return None
        self._held = self._held.lstrip()
        return self._head if found else self._answer_start

    def _answer_start(self) -> "_State | None":
        found = self._begins_with(self._call_starts())
        if found is None:
            return None
        return self._head if found else self._content

    def _content(self) -> "_State | None":
        if not (self._names and self._layout.has_free_text):
            self._piece.content += self._held
            self._held = ""
            return None
        if found := re.search(self._trigger, self._held):
            self._piece.content += self._held[: found.start()].rstrip()
            self._held = self._held[found.end() :]
            return self._head
        self._piece.content += self._take_all_but_a_start_of(self._marks)
        return None

    def _head(self) -> "_State | None":
        """Begin a call at the next head, skipping any marker, tail or separator before it."""
        found = re.search(self._any_head, self._held)
        if not (found and found.lastindex):
            return None
        self._held = self._held[found.end() :]
        call_id = secrets.token_hex(5)[:9]  # the length that Mistral's templates insist on
        self._name = self._names[found.lastindex - 1]
        self._piece.tool_calls.append(ToolCall(index=self._calls, id=call_id, name=self._name))
        self._calls += 1
        self._separator = "{"
        return self._tagged_argument if self._layout.form.tags else self._arguments

    def _arguments(self) -> "_State | None":
        if not self._depth:
            self._held = self._held.lstrip()
        end = next((place + 1 for place, character in enumerate(self._held) if self._closes(character)), None)
        text = self._held[:end]
        self._held = self._held[len(text) :]
        return self._add_to_arguments(text, then=self._head if end else None)

    def _tagged_argument(self) -> "_State | None":
        """Turn the next argument into JSON once its closing tag is there, or end the call at its tail."""
        form = self._layout.form
        assert form.tags
        if self._held.startswith(form.tail):
            self._held = self._held.removeprefix(form.tail)
            return self._add_to_arguments("{}" if self._separator == "{" else "}", then=self._head)
        key, _, rest = self._held.removeprefix(form.tags.before_key).partition(form.tags.before_value)
        closing = form.tags.after_value.lstrip()
        text, closed, rest = rest.partition(closing)
        if not closed:
            return None
        self._held = rest
        known = self._layout.argument_types.get(self._name, {})
        types = known.get(key, known.get(UNLISTED, TYPES))
        value = as_json(text.removesuffix(form.tags.after_value.removesuffix(closing)), types)
        separator, self._separator = self._separator, ", "
        member = f"{separator}{json.dumps(key, ensure_ascii=False)}: {value}"
        return self._add_to_arguments(member, then=self._tagged_argument)

    def _add_to_arguments(self, text: str, *, then: "_State | None") -> "_State | None":
        if calls := self._piece.tool_calls:
            calls[-1].arguments += text
        elif text:
            calls.append(ToolCall(index=self._calls - 1, arguments=text))
        if then == self._head:
            self._name = ""
        return then

    def _closes(self, character: str) -> bool:
        """Advance by one character of the arguments, and return whether it closes their JSON object."""
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
            return False
        self._in_string = character == '"'
        self._depth += (character == "{") - (character == "}")
        return character == "}" and not self._depth

    def _call_starts(self) -> list[str]:
        """How an answer that is nothing but calls begins. In free text, `_content` finds the marker."""
        marks = () if self._layout.has_free_text else self._marks
        return [*marks, *self._layout.bare_starts] if self._names else []

    def _begins_with(self, starts: list[str]) -> bool | None:
        """Return whether the held text begins with one of `starts`, or None if more text is needed to tell."""
        text = _GAP.sub("", self._held, count=1)
        if text.startswith("{"):  # JSON may have any white space
            text, starts = _compact(text), list(map(_compact, starts))
        if text.startswith(tuple(starts)):
            return True
        return None if not self._last and any(start.startswith(text) for start in starts) else False

    def _take_until(self, mark: str) -> tuple[str, bool]:
        """Consume the text before `mark`, without whitespace at its end. Returns it, and whether `mark` is found."""
        if mark not in self._held:
            return self._take_all_but_a_start_of([mark]), False
        text, _, self._held = self._held.partition(mark)
        return text.rstrip(), True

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


_State = Callable[[], "_State | None"]
