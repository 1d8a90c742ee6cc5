"""Arguments that a model writes between tags, as Qwen3-Coder and GLM do: their grammar, and their values as JSON.

A string stands there as it is, with no quotes, and any other value as JSON. So only the schema tells 12 from "12".
"""

import contextlib
import json
from collections.abc import Collection
from typing import Any

from runtime_core.answers import schemas
from runtime_core.answers.forms import ArgumentTags, ToolCallFormat
from runtime_core.answers.json_rules import MOST_TRACKED, JsonRules
from runtime_core.answers.scalars import literal
from runtime_core.options.answers import Function, Schema

UNLISTED = ""  # the key that stands for any argument which the schema does not list
_IN_PYTHON = {"True": "true", "False": "false", "None": "null"}  # templates print these, so models write them too
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", *schemas.DEFINITIONS}


def tagged_arguments(function: Function, schema: Schema, form: ToolCallFormat, rules: JsonRules) -> str:
    """Return the rule for a function's arguments, in any order, and the call's tail."""
    tags = form.tags
    assert tags
    function.refuse_if_strict(schema.keys() - _OF_OBJECTS)
    properties, stated = _properties(schema), schema.get("required")
    other_values = properties.pop(UNLISTED)
    required = list(dict.fromkeys(map(str, stated))) if isinstance(stated, list) else []
    properties = dict.fromkeys(required, other_values) | properties
    function.refuse_if_strict(["so many required properties"] * (len(required) > MOST_TRACKED))
    if (text := f"text[lazy]: ANY {literal(tags.after_value.lstrip())}") not in rules.lines:
        rules.lines.append(text)
    openings = {key: literal(tags.before_key + key + tags.before_value) for key in properties}
    members = {
        key: rules.named(f"{openings[key]} ({_value(function, part, schema, tags, rules)})")
        for key, part in properties.items()
    }
    others = []
    if other_values is not False:
        opening = rf"({literal(tags.before_key)} /[\w.-]{{1,128}}/ {literal(tags.before_value)})"
        unlisted = f"{opening} & ~({' | '.join(openings.values())})" if openings else opening
        others.append(
            rules.named(f"{rules.named(unlisted, 'J')} ({_value(function, other_values, schema, tags, rules)})")
        )
    tracked = [members.pop(key) for key in required[:MOST_TRACKED]]
    return rules.in_any_order(tracked, list(members.values()), others, separator="", end=literal(form.tail))


def argument_types(schema: Schema) -> dict[str, list[str]]:
    """The JSON types that each of a function's arguments may have, with those of any other under `UNLISTED`."""
    return {
        key: sorted({kind for choice in schemas.choices_of(part, schema) for kind in schemas.types_of(choice)})
        for key, part in _properties(schema).items()
    }


def as_json(text: str, types: Collection[str]) -> str:
    """An argument's text as JSON. It is a string unless it spells a value of another of these types."""
    spelling = _IN_PYTHON.get(text.strip(), text.strip())
    with contextlib.suppress(ValueError, RecursionError):
        kind = schemas.type_of(json.loads(spelling, parse_constant=int))  # which refuses NaN and Infinity
        if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
            return spelling
    return json.dumps(text, ensure_ascii=False)


def _properties(schema: Schema) -> dict[str, Any]:
    """Each argument's schema. The root may be a reference or have several choices, whose arguments are all taken."""
    found: dict[str, list[Any]] = {UNLISTED: []}
    for choice in schemas.choices_of(schema, schema):
        listed = choice.get("properties")
        others = {UNLISTED: choice.get("additionalProperties", True)}
        for key, part in ((listed if isinstance(listed, dict) else {}) | others).items():
            if part is not False:
                found.setdefault(key, []).append(part)
    return {key: {"anyOf": parts} if parts else False for key, parts in found.items()}


def _value(function: Function, schema: Any, root: Schema, tags: ArgumentTags, rules: JsonRules) -> str:
    """The alternatives for one argument's value, each with its closing tag."""
    closing = literal(tags.after_value)
    alternatives = []
    for choice in schemas.choices_of(schema, root):
        types = schemas.types_of(choice)
        listed = [choice["const"]] if "const" in choice else choice.get("enum")
        if isinstance(listed, list):
            texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in listed]
            alternatives += [literal(text + tags.after_value) for text in texts]
        elif "string" in types:
            function.refuse_if_strict(choice.keys() - {"type"})
            return "text"
        else:
            alternatives.append(f"{rules.value(choice, root)} {closing}")
            words = [word for word, value in _IN_PYTHON.items() if schemas.type_of(json.loads(value)) in types]
            alternatives += [literal(word + tags.after_value) for word in words]
    return " | ".join(alternatives) or "text"
