"""Writes an answer's layout as a grammar, in llguidance's dialect of Lark.

llguidance's lexer is greedy and never backtracks. So the terminal for free text excludes anything that begins like
thinking or a bare call, and the rules that end at a tag or a marker are lazy.
"""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from runtime_core.answers.forms import Layout
from runtime_core.options.answers import Function, Schema

log = logging.getLogger(__name__)

_TERMINALS = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,4}/", 'ID: /, "id": "[A-Za-z0-9]{9}"/']
_FEW_SPACES = {"whitespace_pattern": r" |\n[ \t]{0,20}"}  # a stuck model would write spaces without end
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")  # as in pydantic's decimals and zod's addresses


def write_grammar(layout: Layout, functions: Sequence[Function], schema: Schema | None) -> str:
    opening, closing = map(_literal, layout.tags)
    rules = [*_TERMINALS]
    starts = [] if layout.in_thought else ["answer"]  # the alternatives of the rule `start`
    answers = []  # those of `answer`, which is what follows any thinking
    if thinks := layout.in_thought or layout.may_think or layout.has_free_text:
        starts.append("thought answer")
        rules.append(f"thought[lazy]: {'' if layout.in_thought else f'GAP? {opening}'} ANY {closing}")
    if schema is not None and not layout.must_call:
        answers.append("value")
        if thinks:
            starts.append("thought GAP value")
        rules.append(f"value: {_json(schema, _FEW_SPACES)}")
    if functions:
        answers.append("calls")
        rules += _calls(layout, functions)
    if layout.has_free_text:
        answers.append("TEXT")
        rules.append(f"TEXT: ANY & ~(GAP? ({' | '.join([opening, *map(_literal, layout.bare_starts)])}) ANY)")
    return "\n".join([f"start: {' | '.join(starts)}", f"answer: {' | '.join(answers)}", *rules])


def _calls(layout: Layout, functions: Sequence[Function]) -> list[str]:
    """Return the rule `calls`, and the rules that it uses."""
    form = layout.form
    marker = _literal(form.marker)
    heads = [form.head_of(function.name) for function in functions]
    rests = [f"{_arguments(function)} {'ID?' * form.writes_ids} {_literal(form.tail)}" for function in functions]
    more = f"({_literal(form.separator)} GAP? call)*" if layout.several_calls else ""
    starts = [f"marker GAP? {_literal(form.opening)} call {more} {_literal(form.closing)}"]
    rules = [f"rest{index}: {rest}" for index, rest in enumerate(rests)]
    for index, head in enumerate(heads if layout.bare_starts else ()):
        rules.append(f"BARE{index}: GAP? {_literal(head)}")
        starts.append(f"BARE{index} rest{index}")
    return [
        *rules,
        f"calls: {' | '.join(starts)}",
        f"marker[lazy]: {f'(ANY {marker}) & TEXT' if layout.has_free_text else f'GAP? {marker}'}",
        f"call: {' | '.join(f'{_literal(head)} rest{index}' for index, head in enumerate(heads))}",
    ]


def _arguments(function: Function) -> str:
    """Return the grammar of a function's arguments. Unless it is strict, unenforceable keywords are ignored."""
    if function.strict:
        return _json(function.parameters, _ONE_LINE)
    schema = json.loads(json.dumps(function.parameters), object_hook=_without_lookaround)
    return _json(schema, _ONE_LINE | {"lenient": True, "coerce_one_of": True})


def _without_lookaround(part: dict[str, Any]) -> dict[str, Any]:
    if isinstance(pattern := part.get("pattern"), str) and _LOOKAROUND.search(pattern):
        log.info("a tool's schema is not enforced in full: the pattern %.80a looks ahead or behind", pattern)
        del part["pattern"]
    return part


def _json(schema: Schema, options: Schema) -> str:
    is_intersection = '"allOf"' in json.dumps(schema)  # whose parts each list only some properties
    return f"%json {json.dumps({**(schema if is_intersection else _closed(schema)), 'x-guidance': options})}"


def _closed(schema: Any) -> Any:
    """Forbid properties that an object does not list, unless the schema asks for them. Small models invent some."""
    if not isinstance(schema, dict) or ("properties" in schema and schema.keys() & _COMBINERS):
        return schema
    closed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            closed[key] = {name: _closed(each) for name, each in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "oneOf"):
            closed[key] = list(map(_closed, value)) if isinstance(value, list) else _closed(value)
    match {"required": [], **schema}:
        case {"properties": dict(listed), "required": list(required)} if listed and "minProperties" not in schema:
            closed.setdefault("additionalProperties", not set(map(str, required)) <= listed.keys())
    return closed


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
