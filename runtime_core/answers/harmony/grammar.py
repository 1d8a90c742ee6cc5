"""The grammar of an answer in Harmony. A whole header is one terminal, since the lexer never backtracks."""

from collections.abc import Sequence

from runtime_core.answers import schemas
from runtime_core.answers.forms import Layout
from runtime_core.answers.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START, TOKENS
from runtime_core.answers.json_rules import JsonRules
from runtime_core.answers.scalars import literal
from runtime_core.options.answers import Function

_TERMINALS = [
    f'CHANNEL: " "? {literal(CHANNEL)} " "?',
    f'HEADER_END: ((/ {{0,2}}/ {literal(CONSTRAIN)} " "? | " ") /[A-Za-z]{{1,16}}/)? {literal(MESSAGE)}',
    'STRAY: CHANNEL "commentary" " to=assistant"?',  # gpt-oss-20b sometimes writes this before the real channel
    f'ANALYSIS: STRAY? CHANNEL "analysis" {literal(MESSAGE)}',
    f'COMMENTARY: CHANNEL "commentary" {literal(MESSAGE)}',
    'FINAL: STRAY? CHANNEL "final" HEADER_END',
    'OF_A_CALL: CHANNEL ("commentary" | "analysis")',
    f'NEXT: {literal(START)} " "? "assistant"',
    f"BODY: ANY & ~(ANY ({' | '.join(map(literal, TOKENS))}) ANY)",
    f"body[lazy]: BODY {literal(END)}",
]


def harmony_rules(layout: Layout, functions: Sequence[Function], values: JsonRules, *, has_value: bool) -> list[str]:
    """Return the rule `start`, and the rules that it uses. With `has_value`, the final channel is the rule `value`."""
    free = ["ANALYSIS"] * layout.may_think + ["COMMENTARY"] * (not layout.must_be_json)
    free += ["FINAL"] * layout.has_free_text
    header = f"({' | '.join(free)})"  # of a message that may have any text
    lasts = [_call(function, values) for function in functions]
    if has_value:
        lasts.append("FINAL GAP? value")
    if layout.has_free_text:
        lasts.append(f"{header} (BODY | body)?")
    start = "messages"
    if layout.in_final:
        start = "GAP? value" if has_value else "(BODY | body | body NEXT messages)?"
    earlier = f"({header} body NEXT)*" if free else ""
    return [f"start: {start}", f"messages: {earlier} ({' | '.join(lasts)})", *_TERMINALS]


def _call(function: Function, values: JsonRules) -> str:
    schema = schemas.to_enforce(function.parameters, strict=function.strict)
    recipient = literal(f" to=functions.{function.name}")
    header = values.named(f"({recipient} OF_A_CALL | OF_A_CALL {recipient}) HEADER_END", "J")
    return f"{header} GAP? {values.value(schema, schema)}"
