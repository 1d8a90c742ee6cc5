"""The options for JSON answers, tool calls and the chat template, in OpenAI's forms, with their checks."""

# ruff: noqa: RUF009  (`option` returns a dataclass field)

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runtime_core.errors import OptionError
from runtime_core.options import checks
from runtime_core.options.declaration import option

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_NAME = re.compile(r"[\w.:/-]{1,128}")
_MAX_PROPERTIES = 5000  # OpenAI's limit too; the time to compile a grammar grows with their square
_MAX_DEPTH = 1000  # llguidance recurses, and about twice this overflows its stack and ends the process


@dataclass(frozen=True)
class Function:
    """A tool that the model may call. With `strict`, a schema that cannot be enforced in full is refused."""

    name: str
    parameters: Schema
    strict: bool


def check_tools(name: str, tools: object) -> Tools:
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise OptionError(f"{name} is {tools!r:.60}", remedy="use a list of dicts, each a function's JSON schema")
    return list(tools)


def check_template_kwargs(name: str, arguments: object) -> dict[str, Any]:
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise OptionError(f"{name} is {arguments!r:.60}", remedy="use a dict such as {'enable_thinking': False}")
    if taken := arguments.keys() & {"messages", "tools"}:
        raise OptionError(f"{name} has {min(taken)}", remedy="give that as an argument of its own")
    return dict(arguments)


def check_tool_choice(name: str, value: Any) -> Any:
    match value:
        case "auto" | "none" | "required" | {"function": {"name": str()}}:
            return value
    example = "{'type': 'function', 'function': {'name': ...}}"
    raise OptionError(f"{name} is {value!r:.60}", remedy=f"use 'auto', 'none', 'required' or {example}")


def check_response_format(name: str, value: object) -> Schema | None:
    """Return the answer's JSON schema, or None for free text. As in llama-server, it may stand beside the type."""
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return _schema(f"the schema in {name}", schema)
        case {"type": "json_schema" | "json_object", "schema": schema}:
            return _schema(f"the schema in {name}", schema)
        case {"type": "json_object"}:
            return {"type": "object"}
    forms = "{'type': 'json_object'} or {'type': 'json_schema', 'json_schema': {'schema': ...}}"
    raise OptionError(f"{name} is {value!r:.60}", remedy=f"use {forms}")


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """The options that decide an answer's form. `response_format` holds the JSON schema that the request gave."""

    response_format: Schema | None = option(None, check_response_format)
    tools: Tools | None = option(None, check_tools)
    tool_choice: str | Mapping[str, Any] = option("auto", check_tool_choice)
    parallel_tool_calls: bool | None = option(None, checks.flag)
    chat_template_kwargs: Mapping[str, Any] = option(
        {}, check_template_kwargs, 'For the template, such as {"enable_thinking": false}.'
    )

    def __post_init__(self) -> None:
        if self.must_call and not self.functions():
            raise OptionError("tool_choice asks for a call, and there are no tools", remedy="give some")

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def functions(self) -> list[Function]:
        """Return the functions that `tool_choice` lets the model call."""
        functions = {function.name: function for function in map(_function, self.tools or ())}
        if len(functions) < len(self.tools or ()):
            raise OptionError("two tools have the same name", remedy="rename one")
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else list(functions.values())
        name = self.tool_choice["function"]["name"]
        checks.known("tool", [name], functions)
        return [functions[name]]


def _function(tool: Mapping[str, Any]) -> Function:
    match tool.get("type", "function"), tool.get("function", tool):
        case "function", {"name": str(name), **rest} if _NAME.fullmatch(name):
            schema = _schema(f"the schema of the tool {name}", rest.get("parameters") or {})
            if schema.get("type", "object") != "object":
                raise OptionError(
                    f"the parameters of the tool {name} are no object", remedy="give a schema of that type"
                )
            if schema.keys() <= {"type", "properties", "required"} and not schema.get("properties"):
                schema = {**schema, "additionalProperties": bool(schema.get("required"))}  # it takes no arguments
            return Function(name, {**schema, "type": "object"}, rest.get("strict") is True)
    raise OptionError(f"a tool is {tool!r:.80}", remedy="give a function whose name has letters, digits, _ and - only")


def _schema(what: str, schema: object) -> Schema:
    """Return a schema as plain JSON, or refuse one that is too large for llguidance."""
    try:
        plain = json.loads(json.dumps(schema, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        plain = None
    if not isinstance(plain, dict):
        raise OptionError(f"{what} is {schema!r:.60}", remedy="give a JSON object")
    properties = 0
    references: dict[str, int] = {}  # for each definition, the depth of the deepest reference to it
    for part, depth in _objects(plain):
        listed = (part.get("properties"), part.get("required"))
        properties += max(len(names) if isinstance(names, dict | list) else 0 for names in listed)
        if isinstance(target := part.get("$ref"), str):
            references[target] = max(depth, references.get(target, 0))
    if properties > _MAX_PROPERTIES:
        raise OptionError(f"{what} has over {_MAX_PROPERTIES} properties", remedy="simplify it")
    if sum(references.values()) > _MAX_DEPTH:  # at worst, each definition refers to the next
        raise OptionError(
            f"{what} refers to {len(references)} definitions, which may nest too deep", remedy="simplify it"
        )
    return plain


def _objects(schema: Schema) -> Iterator[tuple[Schema, int]]:
    """Yield every JSON object in the schema, with its depth. Lists do not add to the depth."""
    unseen: list[tuple[Any, int]] = [(schema, 1)]
    while unseen:
        value, depth = unseen.pop()
        if isinstance(value, dict):
            yield value, depth
            value = value.values()
            depth += 1
        unseen += [(each, depth) for each in value if isinstance(each, dict | list)]
