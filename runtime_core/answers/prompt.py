"""Renders a conversation so that nothing in it is lost.

A chat template may refuse an order of turns, or silently leave out a message, a call, a result or the tools. So each
shape of the conversation is first rendered with a mark in place of every text, and the first to show all is used.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from runtime_core.answers import history
from runtime_core.answers.forms import DEEPSEEK, DEEPSEEK_V31, GEMMA4, HARMONY, HERMES, ToolCallFormat, shows_tools
from runtime_core.answers.gemma.prompt import render_gemma
from runtime_core.answers.harmony.prompt import harmony_arguments, render_harmony, without_headers
from runtime_core.answers.learning import Render
from runtime_core.answers.reply import Reply
from runtime_core.errors import PromptError
from runtime_core.options.answers import AnswerOptions, Tools
from runtime_core.text import Message, Tokenizer
from runtime_core.text.template import check_messages

Reshape = Callable[[list[Message]], list[Message]]

_MARK = re.compile(r"qz\d+zq")
_END_OF_TEXT = "qzENDzq"


def plain_messages(conversation: Sequence[Message | Reply]) -> list[Message]:
    """Check a conversation, and return it with each reply as a message, and with thinking under one name."""
    if isinstance(conversation, list | tuple):
        conversation = [each.as_message() if isinstance(each, Reply) else each for each in conversation]
    messages = []
    for message in map(dict, check_messages(conversation)):
        if (reasoning := message.pop("reasoning", None)) and not message.get("reasoning_content"):
            message["reasoning_content"] = reasoning
        messages.append(message)
    return history.with_results_in_order(messages)


def render(
    tokenizer: Tokenizer,
    messages: list[Message],
    tools: Tools | None,
    form: ToolCallFormat | None,
    options: AnswerOptions,
) -> tuple[str, ToolCallFormat, bool]:
    """Return the prompt, the format of calls that it teaches, and whether that is the model's own.

    With no `form`, the template would ask for calls that cannot be read, so it is not given the tools.
    """
    source = tokenizer.chat_template(with_tools=bool(tools))
    arguments = _arguments(options.chat_template_kwargs, form)
    if form == HARMONY:
        messages = list(map(without_headers, messages))
    if options.continue_final_message:
        messages = _with_an_open_end(messages)
        arguments["add_generation_prompt"] = False
    apply: Render = partial(tokenizer.apply_chat_template, **arguments)
    if form == HARMONY:
        apply = partial(render_harmony, apply)
    elif form == GEMMA4:
        apply = partial(render_gemma, apply, source=source)
    # DeepSeek's templates leave a lone call unclosed, and fail on a second turn of calls.
    native = "tool_calls" in source and form not in DEEPSEEK
    attempts = []
    if not tools or (form and shows_tools(source)):
        attempts.append((messages, tools and list(map(history.with_optional_fields, tools)), form or HERMES, native))
    if tools:
        plain = form if form and form in (*DEEPSEEK, HARMONY, GEMMA4) else HERMES  # these answer in no other form
        described = history.with_tool_instructions(messages, tools, plain)
        attempts.append((described, None, plain, native and plain != HERMES))

    problems = []
    for given, shown_tools, taught, has_calls in attempts:
        marked, marked_tools, marks = _marked(given, shown_tools)
        for reshape in _shapes(given, taught, source, native=has_calls):
            try:
                shown = set(_MARK.findall(apply(reshape(marked), tools=marked_tools)))
                if lost := next((what for mark, what in marks.items() if mark not in shown), None):
                    remedy = "leave it out, or give another template with chat_template (--chat-template)"
                    raise PromptError(f"the chat template leaves out {lost}", remedy=remedy)
                prompt = apply(reshape(given), tools=shown_tools)
                is_own = bool(shown_tools) or taught != HERMES
                return (_cut(prompt) if options.continue_final_message else prompt), taught, is_own
            except PromptError as error:
                problems.append(error)
    raise problems[0]


def _arguments(given: Mapping[str, Any], form: ToolCallFormat | None) -> dict[str, Any]:
    """The template's variables. Gemma 4 and DeepSeek-V3.1 think only if asked, which any effort but "none" does."""
    if form == HARMONY:
        return harmony_arguments(given)
    arguments = dict(given)
    if form in (GEMMA4, DEEPSEEK_V31):
        arguments.setdefault("enable_thinking", given.get("reasoning_effort") not in (None, "none"))
    if form == DEEPSEEK_V31:
        arguments.setdefault("thinking", arguments["enable_thinking"])
    return arguments


def _shapes(messages: list[Message], form: ToolCallFormat, source: str, *, native: bool) -> Iterator[Reshape]:
    """The ways to reshape the conversation, the least changed first."""
    as_native = partial(history.with_native_calls, form=form)
    for_calls: list[Reshape] = [as_native, lambda turns: as_native(history.with_one_thing_a_turn(turns))] * native
    if re.search("[\"']tool[\"']", source):
        for_calls.append(partial(history.with_calls_as_text, form=form, knows_results=True))
    for_calls.append(partial(history.with_calls_as_text, form=form, knows_results=False))
    has_calls = any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
    for first in for_calls if has_calls else for_calls[:1]:
        yield first
        yield partial(_with_empty_thinking, first=first)
        for keeps_system in (True, False):
            yield partial(_alternating, first=first, keeps_system=keeps_system)


def _with_empty_thinking(messages: list[Message], *, first: Reshape) -> list[Message]:
    return [{"reasoning_content": "", **each} if each["role"] == "assistant" else each for each in first(messages)]


def _alternating(messages: list[Message], *, first: Reshape, keeps_system: bool) -> list[Message]:
    return history.with_alternating_turns(first(messages), keeps_system=keeps_system)


def _marked(messages: list[Message], tools: Tools | None) -> tuple[list[Message], Tools | None, dict[str, str]]:
    """The conversation and the tools with marks in place of their texts, and what each mark stands for."""
    marks: dict[str, str] = {}

    def mark(what: str) -> str:
        marks[text := f"qz{len(marks)}zq"] = what
        return text

    marked: list[Message] = []
    for index, message in enumerate(messages):
        own: dict[str, Any] = dict(message)
        if (own.get("content") or "").strip():
            own["content"] = mark(f"message {index}, whose role is {own['role']!r:.40}")
        if calls := own.get("tool_calls"):
            own["tool_calls"] = [
                {**call, "function": function | {"arguments": {"mark": mark(f"a call in message {index}")}}}
                for call, function in zip(calls, list(map(history.function_of, calls)), strict=True)
            ]
        marked.append(own)
    parameters = {"type": "object", "properties": {}}
    function = {"name": mark("the tools"), "description": "", "parameters": parameters} if tools else None
    return marked, tools and [*tools, {"type": "function", "function": function}], marks


def _with_an_open_end(messages: list[Message]) -> list[Message]:
    last = messages[-1]
    if last["role"] != "assistant" or last.get("tool_calls"):
        cause = "continue_final_message needs a last message that is the assistant's text"
        raise PromptError(cause, remedy="add one, or leave that option out")
    return [*messages[:-1], {**last, "content": last["content"] + _END_OF_TEXT}]


def _cut(prompt: str) -> str:
    if _END_OF_TEXT not in prompt:
        cause = "the chat template leaves out the end of the message that is to be continued"
        raise PromptError(cause, remedy="close any thought in it, or leave continue_final_message out")
    return prompt[: prompt.rindex(_END_OF_TEXT)]
