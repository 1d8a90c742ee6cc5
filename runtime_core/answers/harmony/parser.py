"""Parses an answer in Harmony."""

import re

from runtime_core.answers.forms import Layout
from runtime_core.answers.harmony import CHANNEL, END, MESSAGE, START, TOKENS
from runtime_core.answers.parser import Parser, State

_ROLE = re.compile(rf"{re.escape(START)}\s*([^\s<]*)")
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]*)")


class HarmonyParser(Parser):
    """A message that is neither for the user nor for one of the tools counts as thinking, as a call of `python` does.

    An empty line parts the texts of two messages.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._kind = "content"  # the field of the reply that the current message goes to
        self._has_text = False  # whether the current message has
        self._begun: set[str] = set()  # the fields that have text
        self._state = self._body if layout.in_final else self._message_start

    def _message_start(self) -> State | None:
        if (has_header := self._begins_with([*TOKENS, "to="])) is None:
            return None
        self._kind = "content"
        self._has_text = False
        return self._header if has_header else self._body

    def _header(self) -> State | None:
        header, is_complete, rest = self._held.partition(MESSAGE)
        if not is_complete:
            return None
        self._held = rest
        role, recipient = _last(_ROLE, header, "assistant"), _last(_RECIPIENT, header, "assistant")
        if (name := recipient.removeprefix("functions.")) != recipient and name in self._layout.names:
            self._begin_call(name)
            return self._arguments
        is_for_the_user = role == recipient == "assistant" and _last(_CHANNEL, header, "final") != "analysis"
        self._kind = "content" if is_for_the_user else "reasoning"
        return self._body

    def _body(self) -> State | None:
        if self._kind == "content" and self._layout.must_be_json:  # whose strings may hold anything
            return self._rest_as_content
        if self._kind == "reasoning" and not self._has_text:
            self._held = self._held.lstrip()
        text, mark = self._take_until(END, START, CHANNEL)  # a model may forget to end a message
        self._write(text.rstrip() if mark else text)
        if mark != END:
            self._held = mark + self._held
        return self._message_start if mark else None

    def _arguments(self) -> State | None:
        return self._message_start if self._take_json_arguments() else None

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._kind in self._begun and not self._has_text:
            text = f"\n\n{text}"
        setattr(self._piece, self._kind, getattr(self._piece, self._kind) + text)
        self._has_text = True
        self._begun.add(self._kind)


def _last(pattern: re.Pattern[str], header: str, default: str) -> str:
    return str([default, *pattern.findall(header)][-1])
