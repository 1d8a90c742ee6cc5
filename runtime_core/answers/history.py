"""Fits a conversation with tool calls to a chat template, which may know nothing of tools."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from runtime_core.answers.forms import HERMES, ToolCallFormat
from runtime_core.errors import PromptError
from runtime_core.text import Message

_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, answer in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


def with_tool_instructions(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Describe the tools in the first message. No system message is added, since some templates refuse one."""
    instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(_json(tool.get("function", tool)) for tool in tools))
    first = messages[0]
    content = first.get("content") or ""
    parts = (content, instructions) if first["role"] == "system" else (instructions, content)
    return [{**first, "content": "\n\n".join(parts)}, *messages[1:]]


def with_optional_fields(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in a tool's description and parameters. Clients may omit them, but many templates then fail."""
    if "function" not in tool:
        return tool
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
    return {**tool, "function": function}


def with_native_calls(messages: list[Message], form: ToolCallFormat) -> list[Message]:
    """Prepare earlier calls for a template that renders them. It wants arguments as a dict, and not as JSON text."""
    fitted: list[Message] = []
    for message in map(dict, messages):
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [
                {"id": _id(call.get("id"), form), "type": "function", "function": function}
                for call, function in zip(calls, list(map(_function, calls)), strict=True)
            ]
        if "tool_call_id" in message:
            message["tool_call_id"] = _id(message["tool_call_id"], form)
        fitted.append({**message, "content": message.get("content") or ""})
    return fitted


def with_calls_as_text(messages: list[Message], *, knows_results: bool) -> list[Message]:
    """Write earlier calls into the messages' text, for a template that cannot render them.

    Tool results become a user's turn, unless `knows_results` says that the template has the role `tool`.
    """
    fitted: list[Message] = []
    for before, message in zip([None, *messages], map(dict, messages), strict=False):
        text = message.get("content") or ""
        for function in map(_function, message.pop("tool_calls", None) or ()):
            call = f"{HERMES.marker}\n{HERMES.head_of(function['name'])}{_json(function['arguments'])}{HERMES.tail}"
            text = f"{text}\n{call}" if text else call
        if message["role"] == "tool" and not knows_results:
            earlier = f"{fitted.pop()['content']}\n" if before and before["role"] == "tool" else ""
            message = {"role": "user"}
            text = f"{earlier}<tool_response>\n{text}\n</tool_response>"
        fitted.append({**message, "content": text})
    return fitted


def _function(call: object) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
            arguments = rest.get("arguments") or {}
            try:
                parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
                _json(parsed).encode()  # an escape may be half a surrogate pair
                return {"name": name, "arguments": parsed}
            except (ValueError, RecursionError):  # a call that was cut off, sent back with the client's complaint
                return {"name": name, "arguments": arguments}
    raise PromptError(f"a tool call is {call!r:.80}", remedy="give a function with a name and arguments")


def _id(given: object, form: ToolCallFormat) -> object:
    if not form.short_ids or (isinstance(given, str) and len(given) == 9):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
