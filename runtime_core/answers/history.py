"""The ways to reshape a conversation for a chat template that is strict, or knows nothing of tools."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from runtime_core.answers.forms import ToolCallFormat, to_json
from runtime_core.errors import PromptError
from runtime_core.text import Message

_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, answer in this form:
{example}"""
_EXAMPLE = {"name": "the function's name", "arguments": {"an argument's name": "its value"}}


def with_tool_instructions(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: ToolCallFormat
) -> list[Message]:
    """Describe the tools in the first message. No system message is added, since some templates refuse one."""
    described = "\n".join(to_json(tool.get("function", tool)) for tool in tools)
    instructions = _TOOL_INSTRUCTIONS.format(tools=described, example=form.written([_EXAMPLE]))
    first = messages[0]
    content = first.get("content") or ""
    parts = (content, instructions) if first["role"] == "system" else (instructions, content)
    return [{**first, "content": "\n\n".join(parts)}, *messages[1:]]


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Put results in the order of their calls. Most templates show no ids, so only the order pairs them."""
    ordered: list[Message] = []
    places: dict[str, int] = {}
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(group)
        if are_results:
            turns.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
        else:
            calls = (call for call in turns[-1].get("tool_calls") or () if isinstance(call, Mapping))
            places = {str(call.get("id")): place for place, call in enumerate(calls)}
        ordered += turns
    return ordered


def with_optional_fields(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in a tool's description and parameters. Clients may omit them, but many templates then fail."""
    if "function" not in tool:
        return tool
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {**tool, "function": function}


def with_native_calls(messages: list[Message], form: ToolCallFormat) -> list[Message]:
    """Prepare earlier calls for a template that renders them. Most want arguments as a dict, and not as JSON text."""
    fitted: list[Message] = []
    for message in map(dict, messages):
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [
                {"id": _id(call.get("id"), form), "type": "function", "function": function}
                for call, function in zip(calls, list(map(function_of, calls)), strict=True)
            ]
            for call in message["tool_calls"] if form.text_arguments else ():
                call["function"]["arguments"] = to_json(call["function"]["arguments"])
        if "tool_call_id" in message:
            message["tool_call_id"] = _id(message["tool_call_id"], form)
        fitted.append({**message, "content": message.get("content") or ""})
    return fitted


def with_one_thing_a_turn(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result, and any text beside the calls an earlier turn."""
    fitted: list[Message] = []
    waiting: list[Message] = []  # the turns of the latest calls, which are not yet placed
    for message in messages:
        if message["role"] == "tool" and waiting:
            answered = (turn for turn in waiting if turn["tool_calls"][0].get("id") == message.get("tool_call_id"))
            waiting.remove(turn := next(answered, waiting[0]))
            fitted += [turn, message]
            continue
        fitted += waiting
        waiting = [
            {"role": "assistant", "content": "", "tool_calls": [call]} for call in message.get("tool_calls") or ()
        ]
        if message["role"] == "user" and fitted and fitted[-1]["role"] == "tool":
            fitted.append({"role": "assistant", "content": ""})  # some templates let no user follow a result
        if message.get("content") or not waiting:
            fitted.append({key: value for key, value in message.items() if key != "tool_calls"})
        else:
            waiting[0] = {**message, **waiting[0]}  # which keeps its thinking
    return fitted + waiting


def with_stray_results_as_text(messages: list[Message]) -> list[Message]:
    """Make a user's message of a result that follows no call, as when a client has cut its history short."""
    fitted: list[Message] = []
    unanswered = 0
    for message in messages:
        if message["role"] == "tool" and unanswered <= 0:
            message = {"role": "user", "content": _as_result(message["content"])}
        unanswered = unanswered - 1 if message["role"] == "tool" else len(message.get("tool_calls") or ())
        fitted.append(message)
    return fitted


def with_alternating_turns(messages: list[Message], *, keeps_system: bool) -> list[Message]:
    """Join neighbours of one role. A system message becomes the user's, unless it leads and the template has those."""
    groups: list[list[Message]] = []
    for message in messages:
        leads = keeps_system and all(group[0]["role"] == "system" for group in groups[-1:])
        message = {**message, "role": "user"} if message["role"] == "system" and not leads else message
        last = groups[-1][-1] if groups else {}
        if last.get("role") == message["role"] != "tool" and not last.get("tool_calls"):
            groups[-1].append(message)
            continue
        if message["role"] == "assistant" and last.get("role") in (None, "system"):
            groups.append([{"role": "user", "content": ""}])
        groups.append([message])
    texts = ("\n\n".join(filter(None, (message.get("content") for message in group))) for group in groups)
    return [{**group[-1], "content": text} for group, text in zip(groups, texts, strict=True)]


def with_calls_as_text(messages: list[Message], form: ToolCallFormat, *, knows_results: bool) -> list[Message]:
    """Write earlier calls into the messages' text, for a template that cannot render them.

    Tool results become a user's turn, unless `knows_results` says that the template has the role `tool`.
    """
    fitted: list[Message] = []
    for before, message in zip([None, *messages], map(dict, messages), strict=False):
        text = message.get("content") or ""
        if calls := message.pop("tool_calls", None):
            text = "\n".join(filter(None, [text, form.written(list(map(function_of, calls)))]))
        if message["role"] == "tool" and not knows_results:
            earlier = f"{fitted.pop()['content']}\n" if before and before["role"] == "tool" else ""
            message = {"role": "user"}
            text = earlier + _as_result(text)
        fitted.append({**message, "content": text})
    return fitted


def function_of(call: object) -> dict[str, Any]:
    """The `name` and the parsed `arguments` of a call in a message."""
    match call:
        case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
            arguments = rest.get("arguments") or {}
            try:
                parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
                to_json(parsed).encode()  # an escape may be half a surrogate pair
                return {"name": name, "arguments": parsed}
            except (ValueError, RecursionError):  # a call that was cut off, sent back with the client's complaint
                return {"name": name, "arguments": arguments}
    raise PromptError(f"a tool call is {call!r:.80}", remedy="give a function with a name and arguments")


def _as_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def _id(given: object, form: ToolCallFormat) -> object:
    if not form.short_ids or (isinstance(given, str) and len(given) == 9):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
