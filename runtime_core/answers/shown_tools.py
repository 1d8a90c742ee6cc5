"""Simplifies the tools for templates that rewrite a schema in their own notation, as gpt-oss's and Gemma 4's do.

They follow no `$ref` and no `anyOf`, so the model would see no type for a nested class or an optional value. Only the
prompt is changed: the grammar still enforces the schema that was given.
"""

import itertools
from collections.abc import Callable
from typing import Any

from runtime_core.answers import schemas
from runtime_core.answers.forms import to_json
from runtime_core.answers.history import with_optional_fields
from runtime_core.options.answers import Schema, Tools

_MOST_PARTS = 5000  # of one tool, past which no reference is followed, since definitions that share others multiply
_DEEPEST = 16


def with_plain_schemas(tools: Tools, *, rename: Callable[[str], str] = str) -> Tools:
    """`rename` is applied to the name of each property."""
    functions = (with_optional_fields({"function": tool.get("function", tool)})["function"] for tool in tools)
    return [
        {"type": "function", "function": each | {"parameters": _plain_root(each["parameters"], rename)}}
        for each in functions
    ]


def _plain_root(root: Schema, rename: Callable[[str], str]) -> schemas.Part:
    parts = itertools.count()

    def plain(schema: Any, within: tuple[object, ...]) -> schemas.Part:
        """`within` has an entry for each enclosing schema: its reference, if it had one."""
        has_room = next(parts) < _MOST_PARTS
        part = dict(schema) if isinstance(schema, dict) and len(within) < _DEEPEST else {}
        match part:
            case {"$ref": reference, **rest}:
                target = schemas.definition(root, reference)
                if isinstance(target, dict) and reference not in within and has_room:
                    return plain(target | rest, (*within, reference))
                part = {"type": "object", **rest}
            case {"allOf": [dict(only)], **rest}:
                return plain(only | rest, (*within, None))
            case {"anyOf": list(choices), **rest}:
                return _merged([plain(choice, (*within, None)) for choice in choices]) | plain(rest, (*within, None))
            case {"type": [str(kind), "null"] | ["null", str(kind)]}:
                part |= {"type": kind, "nullable": True}
        if part.get("type") == "object":
            part.setdefault("properties", {})  # or Gemma 4's template takes the keywords for them
        if isinstance(properties := part.get("properties"), dict):
            part["properties"] = {rename(key): plain(each, (*within, None)) for key, each in properties.items()}
        if isinstance(required := part.get("required"), list):
            part["required"] = [rename(str(key)) for key in required]
        if "items" in part:
            part["items"] = plain(part["items"], (*within, None))
        return part

    return _with_printable_defaults(plain(root, ()))


def _merged(choices: list[schemas.Part]) -> schemas.Part:
    """One schema for several: the only one that is not null, or else just their types."""
    others = [choice for choice in choices if choice.get("type") != "null"]
    nullable = {"nullable": True} if len(others) < len(choices) else {}
    if len(others) == 1:
        return others[0] | nullable
    return {"type": list(dict.fromkeys(kind for choice in choices for kind in schemas.types_of(choice)))}


def _with_printable_defaults(root: schemas.Part) -> schemas.Part:
    """gpt-oss's template joins the default of a choice to a string, and fails if it is a number or null."""
    properties = root.get("properties")
    for part in properties.values() if isinstance(properties, dict) else ():
        if part.keys() & {"enum", "oneOf"} and not isinstance(part.get("default", ""), str):
            part["default"] = to_json(part["default"])
    return root
