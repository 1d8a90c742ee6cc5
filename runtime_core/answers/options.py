"""The options that shape an answer, which have OpenAI's forms, and their checks."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime_core.errors import OptionError
from runtime_core.options import checks

Schema = Mapping[str, Any]

_NAME = re.compile(r"[\w.:/-]{1,128}")
_MOST_PROPERTIES = 5000  # as at OpenAI; compiling takes time by their square
_MOST_DEPTH = 1000  # llguidance recurses, and about twice this overflows its stack and ends the process


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Schema
    strict: bool


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    response_format: Schema | None = None  # as a schema
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.must_call and not self.functions():
            raise OptionError("tool_choice asks for a call, and there are no tools", remedy="give some")

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def functions(self) -> list[Function]:
        """Those that may be called."""
        functions = {function.name: function for function in map(_function, self.tools or ())}
        if len(functions) < len(self.tools or ()):
            raise OptionError("two tools have the same name", remedy="rename one")
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else list(functions.values())
        checks.known("tool", [name := self.tool_choice["function"]["name"]], functions)
        return [functions[name]]


def check_tool_choice(name: str, value: Any) -> Any:
    match value:
        case "auto" | "none" | "required" | {"function": {"name": str()}}:
            return value
    example = "{'type': 'function', 'function': {'name': ...}}"
    raise OptionError(f"{name} is {value!r:.60}", remedy=f"use 'auto', 'none', 'required' or {example}")


def check_response_format(name: str, value: object) -> Schema | None:
    """Its schema. llama-server also takes one beside the type."""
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
    try:
        plain = json.loads(json.dumps(schema, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        plain = None
    if not isinstance(plain, dict):
        raise OptionError(f"{what} is {schema!r:.60}", remedy="give a JSON object")
    properties, references = 0, dict[str, int]()
    for part, depth in _objects(plain):
        listed = (part.get("properties"), part.get("required"))
        properties += max(len(names) if isinstance(names, dict | list) else 0 for names in listed)
        if isinstance(target := part.get("$ref"), str):
            references[target] = max(depth, references.get(target, 0))
    if properties > _MOST_PROPERTIES:
        raise OptionError(f"{what} has over {_MOST_PROPERTIES} properties", remedy="simplify it")
    if sum(references.values()) > _MOST_DEPTH:  # at worst, each leads to the next
        raise OptionError(
            f"{what} refers to {len(references)} definitions, which may nest too deep", remedy="simplify it"
        )
    return plain


def _objects(schema: Schema) -> Iterator[tuple[Schema, int]]:
    """Every object in it, with its depth in objects."""
    unseen: list[tuple[Any, int]] = [(schema, 1)]
    while unseen:
        value, depth = unseen.pop()
        if isinstance(value, dict):
            yield value, depth
            value, depth = value.values(), depth + 1
        unseen += [(each, depth) for each in value if isinstance(each, dict | list)]
