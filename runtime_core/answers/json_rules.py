"""Writes a JSON schema as Lark rules that take an object's properties in any order.

llguidance's own `%json` takes them only in the schema's order, so a model that writes a later one first would lose the
earlier ones. These rules cover objects, arrays, most strings, `anyOf` and references, and leave the rest to `%json`.
"""

import json
from collections.abc import Sequence
from typing import Any

from runtime_core.answers.scalars import BOUNDS, CHARACTER, scientific_forms, spellings
from runtime_core.answers.schemas import DEFINITIONS, TYPES, Part, choices_of, definition, types_of
from runtime_core.errors import OptionError
from runtime_core.options.answers import Schema, objects_in

MOST_TRACKED = 64  # members whose presence a rule can remember, in the bits of its parameter

_SPACE = r"[ \t]{1,4}| ?(\r?\n){1,2}[ \t]{0,64}"  # bounded, since a stuck model would write spaces without end
_TERMINALS = [
    f"SPACE: /{_SPACE}/",
    'OPEN_OBJECT: "{" SPACE?',
    'CLOSE_OBJECT: SPACE? "}"',
    'OPEN_ARRAY: "[" SPACE?',
    'CLOSE_ARRAY: SPACE? "]"',
    'COMMA: SPACE? "," SPACE?',
    'COLON: SPACE? ":" SPACE?',
    r"MANTISSA: /-?(0|[1-9][0-9]*)(\.[0-9]+)?/",  # apart, or the lexer would not try a bounded number's beside it
    "EXPONENT: /[eE][+-]?[0-9]+/",
    f"CHARACTER: {CHARACTER}",
    r'STRING: "\"" CHARACTER* "\""',
]
_OF_OBJECTS = {"properties", "required", "additionalProperties", "propertyNames"}
_OF_ARRAYS = {"items", "minItems", "maxItems"}
_OF_SCALARS = {"format", "pattern", "minLength", "maxLength", "multipleOf", *BOUNDS}
_MOST_CHARACTERS = 2**25  # of all the rules, in which definitions may be repeated


class JsonRules:
    """Collects the `lines` of one grammar. Its methods return the name of a rule, and equal rules share a name."""

    _ANY = "any"  # the rule for any value
    _KEY = "STRING"  # the terminal for any key

    def __init__(self, lines: list[str] | None = None) -> None:
        """`lines` are those of other rules in the same grammar, if there are any."""
        self.lines = list(_TERMINALS) if lines is None else lines
        self._names: dict[str, str] = {}  # by body
        self._characters = 0
        self._root: Schema = {}
        self._references: dict[str, str] = {}  # the rule for each reference within the root
        self._unwritten: list[str] = []
        self.lines.append(f"{self._ANY}: {self._value({'type': list(TYPES)})}")

    def value(self, schema: Any, root: Schema) -> str:
        """A value of this schema, which is `root` or a part of it. Both are as `schemas.to_enforce` leaves them."""
        if root is not self._root:
            self._root = root
            self._references = {}
        is_beyond_these_rules = schema is root and not _has_only_plain_references(root)
        name = self._left_to_llguidance(root) if is_beyond_these_rules else self._value(schema)
        while self._unwritten:  # a loop, since a chain of definitions may be longer than Python's stack
            reference = self._unwritten.pop()
            rule = self._value(definition(root, reference))
            self.lines.append(f"{self._references[reference]}: {rule}")
        return name

    def named(self, body: str, prefix: str = "j") -> str:
        """A rule with this body, or a terminal if `prefix` is a capital."""
        if body not in self._names:
            self._characters += len(body)
            if self._characters > _MOST_CHARACTERS:
                raise OptionError("the JSON schema is too large to compile", remedy="simplify it")
            self._names[body] = f"{prefix}{len(self.lines)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def in_any_order(
        self, required: Sequence[str], optional: Sequence[str], others: Sequence[str], *, separator: str, end: str
    ) -> str:
        """Members and then `end`. Those in `others` may repeat, as may optional ones beyond the first 64 members."""
        members = [*required, *optional]
        tracked = members[:MOST_TRACKED]
        free = [*members[MOST_TRACKED:], *others]
        if not tracked:
            member = self.named(" | ".join(free)) if free else ""
            return self.named(f"{end} | {member} ({separator} {member})* {end}" if free else end)
        name = f"j{len(self.lines)}"
        choices = [f"{each} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
        choices += [f"{each} {name}_rest::_" for each in free]
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        if_any_left = "" if free else f" %if not(is_ones([0:{len(tracked)}]))"
        self.lines.append(f"{name}_next::_: " + "\n  | ".join(choices))
        self.lines.append(f"{name}_rest::_: {end}{if_complete}\n  | {separator} {name}_next::_{if_any_left}")
        return self.named(f"{name}_next::0x0" + ("" if required else f" | {end}"))

    def _value(self, schema: Any) -> str:
        part = {k: v for k, v in schema.items() if k not in DEFINITIONS} if isinstance(schema, dict) else {}
        match part:
            case {"$ref": reference, **others} if not others and definition(self._root, reference) is not None:
                return self._reference(reference)
            case {"anyOf": [_, *_] as choices, **others} if not others and False not in choices:
                return self.named(" | ".join(map(self._value, choices)))
            case {"enum": [_, *_] as texts, **others} if others in ({}, {"type": "string"}) and _are_texts(texts):
                return self.named(" | ".join(spelling for text in texts for spelling in self._spellings(text)))
            case {"const": str(text), **others} if others in ({}, {"type": "string"}):
                return self.named(" | ".join(self._spellings(text)))
        stated = part.get("type", list(TYPES))
        types = stated if isinstance(stated, list) else [stated]
        if not (isinstance(schema, dict) or schema is True):
            return self._left_to_llguidance({"allOf": [schema]})
        if not part:
            return self._ANY
        if not is_plain(part) or not types:
            return self._left_to_llguidance(part)
        writers = {"object": self._object, "array": self._array, "string": self._string, "number": self._number}
        choices = [write(part) for kind, write in writers.items() if kind in types]
        if scalars := [kind for kind in types if not isinstance(kind, str) or kind not in writers]:
            choices.append(self._scalar(scalars, part))
        return self.named(" | ".join(choices))

    def _spellings(self, text: str) -> list[str]:
        return spellings(text)

    def _key_spellings(self, key: str) -> list[str]:
        return spellings(key)

    def _reference(self, reference: str) -> str:
        if reference not in self._references:
            self._references[reference] = f"j{len(self.lines)}"
            self.lines.append("")  # so that the name is taken
            self._unwritten.append(reference)
        return self._references[reference]

    def _object(self, part: Part) -> str:
        required = dict.fromkeys(part.get("required", []))
        other_values = part.get("additionalProperties", True)
        properties = dict.fromkeys(required, other_values) | part.get("properties", {})
        members = {
            key: self.named(f"({' | '.join(self._key_spellings(key))}) COLON {self._value(schema)}")
            for key, schema in properties.items()
            if schema is not False or key in required
        }
        others = []
        if other_values is not False:
            listed = " | ".join(spelling for key in properties for spelling in self._key_spellings(key))
            key = self.named(f"{self._KEY} & ~({listed})", "J") if listed else self._KEY
            if "propertyNames" in part:
                names = choices_of(part["propertyNames"], self._root)
                key = self._value({"anyOf": [choice | {"type": "string"} for choice in names]})
            others.append(self.named(f"{key} COLON {self._value(other_values)}"))
        optional = [member for key, member in members.items() if key not in required]
        rest = self.in_any_order(
            [members[k] for k in required], optional, others, separator="COMMA", end="CLOSE_OBJECT"
        )
        return self.named(f"OPEN_OBJECT {rest}")

    def _array(self, part: Part) -> str:
        item = self._value(part.get("items", True))
        least, most = part.get("minItems", 0), part.get("maxItems")
        more = "" if most == 1 else f"(COMMA {item}){{{max(0, least - 1)},{most - 1 if most else ''}}}"
        return self.named(f"OPEN_ARRAY {item} {more} CLOSE_ARRAY" + ("" if least else " | OPEN_ARRAY CLOSE_ARRAY"))

    def _string(self, part: Part) -> str:
        match {"minLength": 0, "maxLength": None} | part:
            case {"pattern": _} | {"format": _}:
                pass
            case {"minLength": 0, "maxLength": None}:
                return "STRING"
            case {"minLength": int(least), "maxLength": int() | None as most} if (
                0 <= least <= (most or least) and most != 0
            ):
                return self.named(rf'"\"" CHARACTER{{{least},{most or ""}}} "\""', "J")
        return self._scalar(["string"], part)

    def _number(self, part: Part) -> str:
        bounds = [part[name] for name in BOUNDS if name in part]
        if not bounds and "multipleOf" not in part:
            return self.named("MANTISSA EXPONENT?")
        choices = [self._scalar(["number"], part)]
        if bounds and "multipleOf" not in part and all(type(bound) in (int, float) for bound in bounds):
            choices += [f"{self._left_to_llguidance(each)} {exponent}" for each, exponent in scientific_forms(part)]
        return self.named(" | ".join(choices))

    def _scalar(self, types: list[Any], part: Part) -> str:
        return self._left_to_llguidance({"type": types} | {key: part[key] for key in part if key in _OF_SCALARS})

    def _left_to_llguidance(self, part: Schema) -> str:
        is_scalar = not {"object", "array"} & set(types_of(dict(part)))
        options = {"whitespace_flexible": False} if is_scalar else {"whitespace_pattern": _SPACE}
        if '"$ref"' in json.dumps(part):
            part = {**{key: self._root[key] for key in DEFINITIONS if key in self._root}, **part}
        whole = {**part, "x-guidance": options | {"json_allow_general_unicode_escapes": True}}
        return self.named(f"%json {json.dumps(whole)}")


def _are_texts(values: Sequence[object]) -> bool:
    return all(isinstance(value, str) for value in values)


def is_plain(part: Part) -> bool:
    """Whether the schema is well formed, and says nothing of objects and arrays that these rules leave out."""
    defaults: Part = {"properties": {}, "required": [], "items": True, "minItems": 0, "maxItems": 2**31}
    match defaults | part:
        case {"properties": dict(), "required": list(required), "minItems": int(least), "maxItems": int(most)} as full:
            has_plain_items = full["items"] is True or isinstance(full["items"], dict)
            is_known = part.keys() <= {"type", *_OF_OBJECTS, *_OF_ARRAYS, *_OF_SCALARS}
            is_countable = len(required) <= MOST_TRACKED and 0 <= least <= most > 0
            has_free_keys = "propertyNames" not in part or not (required or full["properties"])
            return has_plain_items and has_free_keys and is_known and is_countable and _are_texts(required)
    return False


def _has_only_plain_references(root: Schema) -> bool:
    """Whether every reference names one of the root's definitions, and so means the same in any part of it."""
    return not any(
        isinstance(part.get("$id"), str)
        or (isinstance(part.get("$ref"), str) and definition(root, part["$ref"]) is None)
        for part in objects_in(root)
    )
