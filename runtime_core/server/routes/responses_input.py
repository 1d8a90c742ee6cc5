"""The items and the tools of a request to OpenAI's Responses API, as those of a chat completion."""

from collections.abc import Iterator

from runtime_core.server.responses import Json
from runtime_core.server.routes.parts import as_content, image_part, unreadable, warn_of_hosted_tool

_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def callable_tools(tools: list[Json]) -> Iterator[Json]:
    """The tools that the client runs itself. One that was in a namespace gets the field `namespace`."""
    for tool in tools:
        match tool:
            case {"type": "function" | "custom", "name": str()}:
                yield tool
            case {"type": "namespace", "name": str(name), "tools": list(members)} if _are_objects(members):
                for member in callable_tools(members):
                    texts = (tool.get("description"), member.get("description"))
                    yield member | {"namespace": name, "description": "\n".join(map(str, filter(None, texts)))}
            case {"type": "function" | "custom" | "namespace"}:
                raise unreadable("a tool", tool)
            case _:
                warn_of_hosted_tool(str(tool.get("type")))


def as_function(tool: Json) -> Json:
    """A callable tool as a chat's function. A custom one, which takes free text, gets that as its only argument."""
    function: Json = {"name": full_name(tool)}
    function |= {key: tool[key] for key in ("description", "parameters", "strict") if tool.get(key) is not None}
    if tool["type"] == "custom":
        function["parameters"] = _TEXT_INPUT
    match tool:
        case {"format": {"definition": str(grammar)}}:
            function["description"] = f"{tool.get('description') or ''}\nIts input follows this grammar:\n{grammar}"
    return {"type": "function", "function": function}


def as_tool_choice(choice: str | Json) -> str | Json:
    match choice:
        case {"type": "function" | "custom", "name": str()} if isinstance(choice, dict):
            return {"type": "function", "function": {"name": full_name(choice)}}
        case {"type": "allowed_tools", "tools": list(tools), **rest} if _are_objects(tools):
            functions = list(map(as_function, callable_tools(tools)))
            return {"allowed_tools": {"mode": rest.get("mode", "auto"), "tools": functions}}
    return choice


def full_name(tool_or_call: Json) -> str:
    """The name by which the model knows a tool."""
    return ".".join(str(tool_or_call[key]) for key in ("namespace", "name") if tool_or_call.get(key))


def as_messages(items: list[Json]) -> list[Json]:
    """The items as chat messages. An assistant's thinking, text and calls are several items, and one message."""
    messages: list[Json] = []

    def assistant(*, without: tuple[str, ...] = ()) -> Json:
        """The assistant's message that is being built, or a new one if that has any of these fields already."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & without:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case {"type": "function_call" | "custom_tool_call", "call_id": call_id, "name": str()}:
                arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
                call = {"id": call_id, "function": {"name": full_name(item), "arguments": arguments}}
                assistant().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
            case {"type": "reasoning"}:
                if thought := _content(item.get("content") or item.get("summary") or ""):
                    assistant(without=("reasoning", "content", "tool_calls"))["reasoning"] = thought
            case {"role": "assistant", "content": content}:
                assistant(without=("content",))["content"] = _content(content)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise unreadable("an input item", item)
    return messages


def _content(content: object) -> str | list[Json]:
    parts: list[str | Json] = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                parts.append(text)
            case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
                parts.append(image_part(url))
            case _:
                raise unreadable("a content part", part)
    return as_content(parts)


def _are_objects(values: list[object]) -> bool:
    return all(isinstance(value, dict) for value in values)
