"""The options for JSON answers, tool calls and the chat template, in OpenAI's forms, with their checks."""

# ruff: noqa: RUF009  (`option` returns a dataclass field)

import inspect
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runtime_core.errors import OptionError
from runtime_core.options import checks
from runtime_core.options.declaration import option

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_NAME = re.compile(r"[\w.:/-]{1,128}")
_MAX_PROPERTIES = 5000  # OpenAI's limit too; the time to compile a grammar grows with their square
_MAX_GRAMMAR_CHARACTERS = 2**18


@dataclass(frozen=True)
class Function:
    """A tool that the model may call. With `strict`, a schema that cannot be enforced in full is refused."""

    name: str
    parameters: Schema
    strict: bool

    def refuse_if_strict(self, unenforced: Collection[str]) -> None:
        """Refuse a strict tool whose schema has these keywords, which the model's format of calls cannot hold it to."""
        if self.strict and unenforced:
            cause = f"the tool {self.name} is strict, and {min(unenforced)} cannot be enforced in this model's calls"
            raise OptionError(cause, remedy="leave out strict, or that part of the schema")


def check_tools(name: str, tools: object) -> Tools:
    if not isinstance(tools, list | tuple) or not all(isinstance(each, Mapping) or callable(each) for each in tools):
        remedy = "use a list of dicts, each a function's JSON schema, or of functions with type annotations"
        raise OptionError(f"{name} is {tools!r:.60}", remedy=remedy)
    return [tool if isinstance(tool, Mapping) else _described(tool) for tool in tools]


def _described(function: Callable[..., Any]) -> Mapping[str, Any]:
    """A Python function as a tool, with its name, its docstring and the schema of its parameters."""
    description = {"name": getattr(function, "__name__", None), "description": inspect.getdoc(function) or ""}
    return {"type": "function", "function": description | {"parameters": _schema_of(function)}}


def _schema_of(annotated: Any) -> dict[str, Any]:
    import pydantic  # slow to import

    try:
        return pydantic.TypeAdapter(annotated).json_schema()
    except (pydantic.PydanticUserError, NameError, ValueError) as error:
        cause = f"{annotated!r:.60} has no JSON schema ({error!s:.200})"
        raise OptionError(cause, remedy="annotate it with types that pydantic knows") from error


def check_grammar(name: str, value: object) -> str:
    if not isinstance(value, str) or len(value) > _MAX_GRAMMAR_CHARACTERS:
        raise OptionError(f"{name} is {value!r:.60}", remedy=f"use GBNF of up to {_MAX_GRAMMAR_CHARACTERS} characters")
    return value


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
        case {"allowed_tools": {"mode": "auto" | "required", "tools": list(tools)} as allowed}:
            for tool in tools:
                _function(tool if isinstance(tool, Mapping) else {})
            return {"allowed_tools": allowed}
    example = "{'type': 'function', 'function': {'name': ...}}"
    raise OptionError(f"{name} is {value!r:.60}", remedy=f"use 'auto', 'none', 'required' or {example}")


def check_response_format(name: str, value: object) -> Schema | None:
    """Return the answer's JSON schema, or None for free text. As in llama-server, it may stand beside the type."""
    match value:
        case type():
            return _schema(f"the schema of {name}", _schema_of(value))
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
    grammar: str | None = option(None, check_grammar)
    continue_final_message: bool = option(False, checks.flag)
    chat_template_kwargs: Mapping[str, Any] = option(
        {}, check_template_kwargs, 'For the template, such as {"enable_thinking": false}.'
    )

    def __post_init__(self) -> None:
        if self.must_call and not self.functions():
            raise OptionError("tool_choice asks for a call, and there are no tools", remedy="give some")
        if self.grammar and (self.response_format is not None or self.functions()):
            raise OptionError("grammar cannot be used with response_format or tools", remedy="give one of them")
        if self.continue_final_message and (self.grammar or self.response_format is not None or self.must_call):
            cause = "a last message of the assistant's cannot be continued under a schema, a grammar or a required call"
            raise OptionError(cause, remedy="leave out that message")

    @property
    def must_call(self) -> bool:
        match self.tool_choice:
            case {"allowed_tools": {"mode": mode}} if not self.names_a_tool:
                return bool(mode == "required")
        return self.tool_choice not in ("auto", "none")

    @property
    def names_a_tool(self) -> bool:
        return isinstance(self.tool_choice, Mapping) and "function" in self.tool_choice

    def functions(self) -> list[Function]:
        """Return the functions that `tool_choice` lets the model call."""
        functions = {function.name: function for function in map(_function, self.tools or ())}
        if len(functions) < len(self.tools or ()):
            raise OptionError("two tools have the same name", remedy="rename one")
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else list(functions.values())
        chosen = [self.tool_choice] if self.names_a_tool else self.tool_choice["allowed_tools"]["tools"]
        names = dict.fromkeys(tool.get("function", tool)["name"] for tool in chosen)
        checks.known("tool", names, functions)
        return [functions[name] for name in names]


def _function(tool: Mapping[str, Any]) -> Function:
    match tool.get("type", "function"), tool.get("function", tool):
        case "function", {"name": str(name), **rest} if _NAME.fullmatch(name):
            schema = _schema(f"the schema of the tool {name}", rest.get("parameters") or {"properties": {}})
            if schema.get("type", "object") != "object":
                raise OptionError(
                    f"the parameters of the tool {name} are no object", remedy="give a schema of that type"
                )
            if schema.keys() <= {"type", "properties", "required"} and schema.get("properties") == {}:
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
    listed = ((part.get("properties"), part.get("required")) for part in objects_in(plain))
    counts = (max(len(names) if isinstance(names, dict | list) else 0 for names in both) for both in listed)
    if sum(counts) > _MAX_PROPERTIES:
        raise OptionError(f"{what} has over {_MAX_PROPERTIES} properties", remedy="simplify it")
    return plain


def objects_in(schema: Schema) -> Iterator[Schema]:
    """Yield every JSON object in the schema."""
    unseen: list[Any] = [schema]
    while unseen:
        if isinstance(value := unseen.pop(), dict):
            yield value
            value = value.values()
        unseen += [each for each in value if isinstance(each, dict | list)]
