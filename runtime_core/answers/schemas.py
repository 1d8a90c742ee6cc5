"""Rewrites a JSON schema into the one that is enforced."""

import logging
import re
from collections.abc import Callable
from typing import Any

from runtime_core.options.answers import Schema

log = logging.getLogger(__name__)

Part = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
TYPES = ("object", "array", "string", "number", "boolean", "null")

_BY_NAME = {"properties", "patternProperties", *DEFINITIONS}  # keywords whose values are dicts of schemas
_NESTED = {
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "propertyNames",
}
_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("not", "if", "then", "else", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
}
_ASSERTIONS = {
    *("type", "enum", "const", "$ref", "$id", "$anchor", "$dynamicRef", "$recursiveRef", "required", "format"),
    *("pattern", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_ADDING_PROPERTIES = {"patternProperties", "then", "else", "dependencies", "dependentSchemas"}
_KEYWORDS = _ASSERTIONS | _BY_NAME | _NESTED | _UNENFORCEABLE  # any other only annotates
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")  # as in pydantic's decimals and zod's addresses
_ROOT = "#/$defs/the-root"


def to_enforce(schema: Schema, *, strict: bool) -> Schema:
    """The schema without annotations, and unless it is `strict`, without what no grammar can enforce."""
    plain = _each_part(schema, _without_annotations)
    if not strict:
        plain = _each_part(plain, _without_the_unenforceable)
    parts: list[Part] = []
    _each_part(plain, parts.append)
    keywords = {key for part in parts for key in part}
    references = {str(part["$ref"]) for part in parts if "$ref" in part}
    has_inner_ids = any("$id" in part for part in parts[:-1])  # the last is the root
    if all(reference.startswith("#") and not has_inner_ids for reference in references):
        plain = _each_part(plain, lambda part: _without(part, {"$id"}))  # no reference depends on it
        keywords.discard("$id")
    if "allOf" not in keywords:  # whose parts each list only some properties
        plain = _closed(plain)
    targets = {reference.split("/")[1] for reference in references if reference.startswith("#/")}
    plain = {key: value for key, value in schema.items() if key in targets} | plain  # such as OpenAPI's "components"
    if "#" in references and "$id" not in keywords and isinstance(plain.get("$defs", {}), dict):
        # The root becomes a definition, so that any part can be compiled with the definitions alone.
        plain = _each_part(plain, lambda part: part | {"$ref": _ROOT} if part.get("$ref") == "#" else part)
        root = {key: value for key, value in plain.items() if key not in DEFINITIONS}
        plain = plain | {"$defs": {**plain.get("$defs", {}), _ROOT.rpartition("/")[2]: root}}
    return plain  # type: ignore[no-any-return]


def without_patterns(schema: Schema) -> Schema:
    dropped = {"pattern", "patternProperties", "format", "minProperties", "maxProperties", "multipleOf"}
    return _each_part(schema, lambda part: _without(part, dropped))  # type: ignore[no-any-return]


def only_the_names(schema: Schema) -> Schema:
    """An object with the same properties, which may have any values."""
    listed = schema.get("properties")
    return {"type": "object", "properties": dict.fromkeys(listed if isinstance(listed, dict) else (), True)}


def definition(root: Schema, reference: object) -> Any:
    """The definition that a `$ref` names, or None if it names anything else."""
    found = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", reference) if isinstance(reference, str) else None
    definitions = root.get(found[1]) if found else None
    return definitions.get(found[2]) if found and isinstance(definitions, dict) else None


def choices_of(schema: Any, root: Schema) -> list[Part]:
    """The plain schemas of which a value must fit one, after following references and `anyOf`."""
    choices, unseen, followed = [], [schema], set()
    while unseen:
        match unseen.pop():
            case {"$ref": str(reference)}:
                unseen += [] if reference in followed else [definition(root, reference)]
                followed.add(reference)
            case {"anyOf": list(parts), **rest} | {"oneOf": list(parts), **rest} | {"allOf": [_] as parts, **rest}:
                unseen += [rest | part if isinstance(part, dict) else part for part in reversed(parts)]
            case part if part is not False:
                choices.append(part if isinstance(part, dict) else {})
    return choices


def types_of(part: Part) -> list[str]:
    """The JSON types that a plain schema allows."""
    values = [part["const"]] if "const" in part else part.get("enum")
    stated = list(map(type_of, values)) if isinstance(values, list) else part.get("type", list(TYPES))
    return list(map(str, stated if isinstance(stated, list) else [stated]))


def type_of(value: object) -> str:
    names = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
    return names.get(type(value), "null")


def _each_part(schema: Any, change: Callable[[Part], Any]) -> Any:
    """Apply `change` to the schema and each schema within it, but not to data such as a `const`."""
    if isinstance(schema, list):
        return [_each_part(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    part = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            part[key] = {name: _each_part(each, change) for name, each in value.items()}
        elif key in _NESTED:
            part[key] = _each_part(value, change)
    return change(part)


def _without_annotations(part: Part) -> Part:
    """Drop what asks nothing of a value. A format that llguidance does not know, such as pydantic's "path", is one."""
    idle = {"uniqueItems": False, "propertyNames": {"type": "string"}}
    kept = {key: value for key, value in part.items() if key in _KEYWORDS and (key, value) not in idle.items()}
    if kept.get("format") not in _FORMATS:
        kept.pop("format", None)
    match kept:
        case {"allOf": [{"$ref": str()} as only], **others} if not others:  # how a reference used to be annotated
            return dict(only)
        case {"anyOf": list(choices)} if {"not": {}} in choices:  # zod's optional value
            kept["anyOf"] = [choice for choice in choices if choice != {"not": {}}]
    return _as_any_of(kept) if "discriminator" in part else kept  # whose property lets only one choice fit


def _without_the_unenforceable(part: Part) -> Part:
    dropped = part.keys() & _UNENFORCEABLE
    if isinstance(pattern := part.get("pattern"), str) and _LOOKAROUND.search(pattern):
        dropped.add("pattern")
    if dropped:
        log.info("a tool's schema is not enforced in full: it has %s", ", ".join(sorted(dropped)))
    return _as_any_of(_without(part, dropped))


def _without(part: Part, keywords: set[str]) -> Part:
    """A looser schema. Where these keywords could have let in further properties, any are let in."""
    opened = {"additionalProperties": True} if part.keys() & keywords & _ADDING_PROPERTIES else {}
    return {key: value for key, value in part.items() if key not in keywords} | opened


def _as_any_of(part: Part) -> Part:
    return part if "anyOf" in part else {"anyOf" if key == "oneOf" else key: value for key, value in part.items()}


def _closed(schema: Any) -> Any:
    """Forbid properties that an object does not list, unless the schema asks for them. Small models invent some."""
    if not isinstance(schema, dict) or ("properties" in schema and schema.keys() & _COMBINERS):
        return schema
    closed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", *DEFINITIONS) and isinstance(value, dict):
            closed[key] = {name: _closed(each) for name, each in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "oneOf"):
            closed[key] = list(map(_closed, value)) if isinstance(value, list) else _closed(value)
    match {"required": [], **schema}:
        case {"properties": dict(listed), "required": list(required)} if listed and "minProperties" not in schema:
            closed.setdefault("additionalProperties", not set(map(str, required)) <= listed.keys())
    return closed
