"""The grammar of Gemma 4's answers. The model may begin a call without closing its thought."""

import logging
import re
from collections.abc import Collection, Sequence

from runtime_core.answers import schemas
from runtime_core.answers.forms import BARE_KEY, GEMMA4, Layout, in_gemmas_notation
from runtime_core.answers.gemma import CALL, KEY_QUOTES, QUOTE
from runtime_core.answers.json_rules import JsonRules, is_plain
from runtime_core.answers.scalars import literal
from runtime_core.answers.schemas import Part
from runtime_core.options.answers import Function, Schema

log = logging.getLogger(__name__)

_TERMINALS = [
    f"QUOTE: {literal(QUOTE)}",
    "QUOTED: QUOTE (ANY & ~(ANY QUOTE ANY)) QUOTE",
    rf"""KEY: QUOTED | /{BARE_KEY}/ | /"[^"\n]*"/ | /'[^'\n]*'/""",
]
_UNLIKE_JSON = {"object", "array", "string"}


def gemma_rules(layout: Layout, functions: Sequence[Function], values: JsonRules, *, has_value: bool) -> list[str]:
    """Return the rule `start`, and the rules that it uses. With `has_value`, the answer may be the rule `value`."""
    opening, closing = map(literal, layout.tags)
    rules = [*_TERMINALS, f"CALL: {literal(CALL)}", "FIRST_CALL: GAP? CALL"]
    if functions:
        arguments = ArgumentRules(values.lines)
        calls = (f"{literal(function.name)} {arguments.of(function)}" for function in functions)
        rules.append(f"call: ({' | '.join(calls)}) BLANK? {literal(GEMMA4.tail)}")
        rules.append(f"calls: call {'(BLANK? CALL call)*' * layout.several_calls}")
    if layout.has_free_text:
        return ["start: ANY | trigger calls", "trigger[lazy]: ANY CALL", *rules]
    answers = ["FIRST_CALL calls"] * bool(functions) + ["GAP? value"] * has_value
    starts = [] if layout.in_thought else ["answer"]
    if layout.in_thought or layout.may_think:
        unfinished = "ANY & ~(ANY CALL ANY)" if functions else "ANY"
        rules.append(f"THOUGHT: {'' if layout.in_thought else f'GAP? {opening}'} ({unfinished})")
        rules.append(f"thought[lazy]: THOUGHT {closing}")
        starts.append("thought answer")
        if functions:
            rules.append("interrupted[lazy]: THOUGHT CALL")
            starts.append("interrupted calls")
    return [f"start: {' | '.join(starts)}", f"answer: {' | '.join(answers)}", *rules]


class ArgumentRules(JsonRules):
    """A schema's rules in Gemma 4's notation.

    llguidance's own rules write JSON, so only numbers and words are left to them. What else they would have enforced
    is loosened, or refused if the tool is strict.
    """

    _ANY = "any_argument"
    _KEY = "KEY"

    def of(self, function: Function) -> str:
        self._function = function
        schema = schemas.to_enforce(function.parameters, strict=function.strict)
        return self.value(schema, schema)

    def _spellings(self, text: str) -> list[str]:
        return [literal(in_gemmas_notation(text))]

    def _key_spellings(self, key: str) -> list[str]:
        quoted = [f"{quote}{key}{quote}" for quote in KEY_QUOTES if quote not in key]
        return list(map(literal, [key] * bool(re.fullmatch(BARE_KEY, key)) + quoted))

    def _string(self, part: Part) -> str:
        self._do_without(part.keys() & {"pattern", "format"})
        match {"minLength": 0, "maxLength": None} | part:
            case {"minLength": 0, "maxLength": None}:
                return "QUOTED"
            case {"minLength": int(least), "maxLength": None | int() as most} if least >= 0 and (
                most is None or least <= most
            ):
                length = f"{{{least},{'' if most is None else most}}}"
                return self.named(f"(QUOTE /(?s:.){length}/ QUOTE) & QUOTED", "J")
        self._do_without(part.keys() & {"minLength", "maxLength"})
        return "QUOTED"

    def _left_to_llguidance(self, part: Schema) -> str:
        part = {key: value for key, value in part.items() if key not in schemas.DEFINITIONS}
        types = schemas.types_of(part)
        in_python = ['"None"'] * ("null" in types)  # the template prints that for null, so the model may too
        if types and not _UNLIKE_JSON.intersection(types):
            return self.named(" | ".join([super()._left_to_llguidance(part), *in_python]))
        match part:
            case {"const": value, **rest}:
                return self._left_to_llguidance({**rest, "enum": [value]})
            case {"enum": list(listed), **rest} if fitting := [each for each in listed if _has_type(each, rest)]:
                self._do_without(rest.keys() - {"type"})
                words = in_python * (None in fitting)
                return self.named(" | ".join([*(literal(in_gemmas_notation(each)) for each in fitting), *words]))
        return self._value(self._simpler(part))

    def _simpler(self, part: Part) -> Part:
        """A schema that allows all that `part` does, and is a step nearer to what `JsonRules` itself writes."""
        match part:
            case {"$ref": reference, **rest} if self._refers_to_its_type(reference, rest):
                self._do_without(rest.keys() - {"type"})
                return {"$ref": reference}
            case {"allOf": [dict(only)], **rest} if _agree(only, rest):
                return only | rest
            case {"anyOf": [_, *_] as choices, **rest} | {"oneOf": [_, *_] as choices, **rest}:
                parts = [each if isinstance(each, dict) else {} for each in choices if each is not False]
                if parts and all(_agree(each, rest) for each in parts):
                    self._do_without(part.keys() & {"oneOf"})
                    return {"anyOf": [rest | each for each in parts]}
        kept = {key: value for key, value in part.items() if is_plain({key: value}) and (key, value) != ("type", [])}
        if not is_plain(kept):  # its keywords are beyond the rules only together
            kept = {key: kept[key] for key in ("type", "properties") if key in kept}
        if "prefixItems" in part:  # beside which `items` means only the later ones
            kept.pop("items", None)
        if "patternProperties" in part:
            kept.pop("additionalProperties", None)
        self._do_without(part.keys() - kept.keys())
        return kept

    def _refers_to_its_type(self, reference: object, rest: Part) -> bool:
        """Whether the reference names a definition, all of whose values have a type that `rest` allows."""
        target = schemas.definition(self._root, reference)
        types = {kind for choice in schemas.choices_of(target, self._root) for kind in schemas.types_of(choice)}
        return target is not None and bool(types) and types <= _with_integers(schemas.types_of(rest))

    def _do_without(self, keywords: Collection[str]) -> None:
        if keywords:
            self._function.refuse_if_strict(keywords)
            log.info("a tool's schema is not enforced in full: it has %s", ", ".join(sorted(keywords)))


def _agree(first: Part, second: Part) -> bool:
    """Whether two schemas can be merged, since neither has another value for a keyword of the other."""
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _has_type(value: object, part: Part) -> bool:
    return schemas.type_of(value) in _with_integers(schemas.types_of(part))


def _with_integers(types: list[str]) -> set[str]:
    return {*types, *["integer"] * ("number" in types)}
