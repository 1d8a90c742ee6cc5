"""Learns a model's format of tool calls, by having its chat template write some."""

import contextlib
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import takewhile
from typing import Any

from runtime_core.answers.forms import ArgumentTags, ToolCallFormat, to_json
from runtime_core.errors import PromptError
from runtime_core.text import Message

Render = Callable[..., str]  # as `Tokenizer.apply_chat_template`

_ARGUMENTS = {"key_one": "value_one", "key_two": "value_two", "key_three": 3333}
_FUNCTIONS = [{"name": name, "arguments": _ARGUMENTS} for name in ("first_function", "second_function")]
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in _ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_ARGUMENTS)}
_TOOLS = [
    {"type": "function", "function": {"name": each["name"], "description": "A tool.", "parameters": _PARAMETERS}}
    for each in _FUNCTIONS
]
_ANSWER = "plain_answer"
_MARKER = re.compile(r"\s*(<[^<>]+>|\[[A-Z_]+\])(\s*)")
_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")
_CLOSING_TAG = re.compile(r"\s*</[^<>]+>")


def learnt_format(render: Render, ends: Collection[str]) -> ToolCallFormat | None:
    """Return the template's format, or None if it writes no calls, or writes them in a way that no format describes.

    `ends` are the texts of the end tokens, which some templates write after calls and not after a plain answer.
    """
    for as_text in (False, True):
        with contextlib.suppress(PromptError):
            written = _calls_as_written(render, as_text=as_text)
            for end in filter(None, ends):
                written = written.partition(end)[0]
            form = written and _format_of(written)
            if form and _without_spaces(form.written(_FUNCTIONS)) == _without_spaces(written):
                return replace(form, text_arguments=as_text)
    return None


def _calls_as_written(render: Render, *, as_text: bool) -> str:
    """The text that stands where a plain answer would, in a turn with two calls. It is empty if none does."""

    def conversation(**answer: Any) -> str:
        messages: list[Message] = [{"role": "user", "content": "A question."}, {"role": "assistant", **answer}]
        return _EMPTY_THOUGHT.sub("", render(messages, tools=_TOOLS, add_generation_prompt=False))

    functions = [each | {"arguments": to_json(_ARGUMENTS)} if as_text else each for each in _FUNCTIONS]
    calls = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    before, found, after = (part.strip() for part in conversation(content=_ANSWER).partition(_ANSWER))
    whole = conversation(content="", tool_calls=calls).strip()
    if not (found and whole.startswith(before) and whole.endswith(after)):
        return ""
    return whole.removeprefix(before).removesuffix(after).strip()


def _format_of(written: str) -> ToolCallFormat | None:
    """Cut two calls into what precedes, parts and follows them."""
    spaced = r"\s*".join(map(re.escape, re.findall(r'"\w+"|\d+|\S', to_json(_ARGUMENTS))))
    tagged = r"key_one(?P<before_value>.+?)value_one(?P<between>.+?)key_two.+?3333"
    marker = _MARKER.match(written)
    for first, second in ((spaced, spaced), (tagged, r"key_one.+?3333")):
        pattern = (
            rf"(?s)(?P<start>.*?)first_function(?P<after_name>.*?){first}(?P<middle>.*?)second_function.*?{second}"
        )
        if marker and (found := re.match(pattern, written[marker.end() :])):
            return _assembled(marker, found.groupdict(), end=found.string[found.end() :])
    return None


def _assembled(marker: re.Match[str], parts: dict[str, str], *, end: str) -> ToolCallFormat | None:
    start, after_name, middle = parts["start"], parts["after_name"], parts["middle"]
    tags = None
    if "between" in parts:
        if not (closing := _CLOSING_TAG.match(parts["between"])):
            return None
        tags = ArgumentTags(parts["between"].removeprefix(closing[0]), parts["before_value"], closing[0])
        after_name = after_name.removesuffix(tags.before_key)
        middle, end = middle.removeprefix(closing[0]), end.removeprefix(closing[0])
    before_name = _common_start(start[::-1], middle[::-1])[::-1]
    middle = middle.removesuffix(before_name)
    tail = _common_start(middle, end)
    tail = re.sub(r"<[^<>]*$", "", tail) if tail != end else tail  # two tags may begin alike
    form = ToolCallFormat(
        marker=marker[1],
        gap=marker[2],
        opening=start.removesuffix(before_name),
        head=f"{before_name}NAME{after_name}",
        tail=tail,
        separator=middle.removeprefix(tail).rstrip() or middle.removeprefix(tail),
        closing=end.removeprefix(tail),
        tags=tags,
    )
    names_itself_once = form.head.count("NAME") == 1 and "call0000" not in f"{start}{after_name}{middle}{end}"
    return form if names_itself_once and (tail or not tags) else None


def _common_start(first: str, second: str) -> str:
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _without_spaces(text: str) -> str:
    return "".join(text.split())
