"""Parses Gemma 4's answers, and turns the arguments of its calls into JSON as they arrive."""

import json
import re

from runtime_core.answers.forms import Layout
from runtime_core.answers.gemma import CALL, KEY_QUOTES, QUOTE
from runtime_core.answers.parser import Parser, State

_CHANNEL = "<|channel>"
_WORD = re.compile(r"[^\s,\]}]+(?=[\s,\]}])")  # a number, true, false or null, once it is complete


class GemmaParser(Parser):
    """The model may think again after some content, and may write either tag of a thought alone, which is dropped."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._call = [CALL] * bool(layout.names)
        self._brackets: list[str] = []  # those that are open in the arguments
        self._state = self._thought_start if layout.in_thought else self._answer_start

    def _answer_start(self) -> State | None:
        if self._layout.has_free_text:
            return self._content
        if (is_marked := self._begins_with([_CHANNEL, *self._call])) is None:
            return None
        return self._content if is_marked else self._rest_as_content  # JSON, whose strings may hold any tag

    def _content(self) -> State | None:
        text, mark = self._take_until(_CHANNEL, self._layout.tags[1], *self._call)
        self._piece.content += text.rstrip() if mark == CALL or not self._layout.has_free_text else text
        if not mark:
            return None
        return {_CHANNEL: self._channel, CALL: self._head}.get(mark, self._content)

    def _channel(self) -> State | None:
        if self._held.startswith("thought"):
            self._held = self._held.removeprefix("thought")
            return self._thought_start
        return None if "thought".startswith(self._held) and not self._last else self._content

    def _thought_start(self) -> State | None:
        self._held = self._held.lstrip()
        return self._thought if self._held else None

    def _thought(self) -> State | None:
        text, mark = self._take_until(self._layout.tags[1], *self._call)
        self._piece.reasoning += text.rstrip() if mark else text
        if not mark:
            return None
        return self._head if mark == CALL else self._after_thought

    def _after_thought(self) -> State | None:
        self._held = self._held.lstrip()
        return self._answer_start if self._held else None

    def _head(self) -> State | None:
        name, brace, rest = self._held.partition("{")
        if not brace:
            return None
        self._held = brace + rest
        self._begin_call(name)
        return self._value

    def _after_call(self) -> State | None:
        _, found, rest = self._held.partition(CALL)
        if not found:
            return None
        self._held = rest
        return self._head

    def _value(self) -> State | None:
        """Read the start of a value, or what stands between two."""
        self._held = held = self._held.lstrip()
        if held.startswith(QUOTE):
            self._held = held.removeprefix(QUOTE)
            self._add_to_arguments('"')
            return self._string
        if held.startswith(tuple("{[]},")):
            self._held = held[1:]
            return self._punctuation(held[0])
        if not (word := _WORD.match(held)):
            return None
        self._held = held[word.end() :]
        self._add_to_arguments("null" if word[0] == "None" else word[0])
        return self._value

    def _punctuation(self, character: str) -> State:
        if character in "{[":
            self._brackets.append(character)
        elif character in "}]":
            self._brackets.pop()
        self._add_to_arguments(", " if character == "," else character, ends_call=not self._brackets)
        if not self._brackets:
            return self._after_call
        return self._key if character in "{," and self._brackets[-1] == "{" else self._value

    def _key(self) -> State | None:
        self._held = held = self._held.lstrip()
        if held.startswith("}"):
            return self._value
        quote = next((each for each in KEY_QUOTES if held.startswith(each)), "")
        if not (found := re.match(rf"(?s){re.escape(quote)}(.*?){re.escape(quote)}\s*:", held)):
            return None
        self._held = held[found.end() :]
        self._add_to_arguments(f"{json.dumps(found[1], ensure_ascii=False)}: ")
        return self._value

    def _string(self) -> State | None:
        text, closed = self._take_until(QUOTE)
        self._add_to_arguments(json.dumps(text, ensure_ascii=False)[1:-1] + '"' * bool(closed))
        return self._value if closed else None
