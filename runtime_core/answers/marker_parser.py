"""Parses the commonest kind of answer: thinking between two tags, then content, then calls after a marker."""

import json
import re

from runtime_core.answers.forms import Layout, pieces_of
from runtime_core.answers.parser import GAP, Parser, State
from runtime_core.answers.schemas import TYPES
from runtime_core.answers.tagged import UNLISTED, as_json


class MarkerParser(Parser):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        form = layout.form
        # Before tags, a head may end with the name, which could be the start of a longer name.
        after = f"(?={re.escape(form.tags.before_key)}|{re.escape(form.tail)})" if form.tags else ""
        heads = {head: name for name in layout.names for head in form.heads_of(name)}
        patterns = (r"\s*".join(map(re.escape, pieces_of(head))) for head in heads)
        self._any_head = "|".join(f"({pattern}{after})" for pattern in patterns)
        self._names = list(heads.values())  # of the function for each group in that expression
        gap = GAP.pattern if form.lead else "\n?"
        self._trigger = "|".join(f"{re.escape(marker)}{gap}(?={re.escape(lead)})" for marker, lead in layout.triggers)
        self._marks = {marker or lead for marker, lead in layout.triggers}
        self._state = self._thought_start if layout.in_thought else self._start
        self._separator = ""  # what precedes the next tagged argument in the JSON

    def _start(self) -> State | None:
        opening = self._layout.tags[0]
        found = self._begins_with([opening])
        if found is None:
            return None
        if not found:
            return self._answer_start
        self._held = self._held.partition(opening)[2]
        return self._thought_start

    def _thought_start(self) -> State | None:
        self._held = self._held.lstrip()
        return self._thought if self._held else None

    def _thought(self) -> State | None:
        text, closed = self._take_until(self._layout.tags[1])
        self._piece.reasoning += text.rstrip() if closed else text
        return self._after_thought if closed else None

    def _after_thought(self) -> State | None:
        if (found := self._begins_with(self._layout.bare_starts)) is None or not self._held.strip():
            return None
        self._held = self._held.lstrip()
        return self._head if found else self._answer_start

    def _answer_start(self) -> State | None:
        found = self._begins_with(self._call_starts())
        if found is None:
            return None
        return self._head if found else self._content

    def _content(self) -> State | None:
        if not (self._names and self._layout.has_free_text):
            return self._rest_as_content
        if found := re.search(self._trigger, self._held):
            self._piece.content += self._held[: found.start()].rstrip()
            self._held = self._held[found.end() :]
            return self._head
        self._piece.content += self._take_all_but_a_start_of(self._marks)
        return None

    def _head(self) -> State | None:
        """Begin a call at the next head, skipping any marker, tail or separator before it."""
        found = re.search(self._any_head, self._held)
        if not (found and found.lastindex):
            return None
        self._held = self._held[found.end() :]
        self._begin_call(self._names[found.lastindex - 1])
        self._separator = "{"
        return self._tagged_argument if self._layout.form.tags else self._arguments

    def _arguments(self) -> State | None:
        return self._head if self._take_json_arguments() else None

    def _tagged_argument(self) -> State | None:
        """Turn the next argument into JSON once its closing tag is there, or end the call at its tail."""
        form = self._layout.form
        assert form.tags
        if self._held.startswith(form.tail):
            self._held = self._held.removeprefix(form.tail)
            self._add_to_arguments("{}" if self._separator == "{" else "}", ends_call=True)
            return self._head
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
        self._add_to_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: {value}")
        return self._tagged_argument

    def _call_starts(self) -> list[str]:
        """How an answer that is nothing but calls begins. In free text, `_content` finds the marker."""
        marks = () if self._layout.has_free_text else self._marks
        return [*marks, *self._layout.bare_starts] if self._names else []
