"""Writes an answer's layout as a grammar, in llguidance's dialect of Lark.

llguidance's lexer is greedy and never backtracks. So the terminal for free text excludes anything that begins like
thinking or a bare call, and the rules that end at a tag or a marker are lazy.
"""

from collections.abc import Sequence

from runtime_core.answers import schemas
from runtime_core.answers.forms import Layout
from runtime_core.answers.json_rules import JsonRules, literal
from runtime_core.answers.tagged import tagged_arguments
from runtime_core.errors import OptionError
from runtime_core.options.answers import Function, Schema

_TERMINALS = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,4}/", 'ID: /, "id": "[A-Za-z0-9]{9}"/']


def write_grammar(layout: Layout, functions: Sequence[Function], schema: Schema | None) -> str:
    opening, closing = map(literal, layout.tags)
    rules = [*_TERMINALS]
    values = JsonRules()
    starts = [] if layout.in_thought else ["answer"]  # the alternatives of the rule `start`
    answers = []  # those of `answer`, which is what follows any thinking
    if thinks := layout.in_thought or layout.may_think or layout.has_free_text:
        starts.append("thought answer")
        rules.append(f"UNFINISHED_THOUGHT: {'' if layout.in_thought else f'GAP? {opening}'} ANY")
        rules.append(f"thought[lazy]: UNFINISHED_THOUGHT {closing}")
    if schema is not None and not layout.must_call:
        answers.append("value")
        if thinks:
            starts.append("thought GAP value")
        enforced = schemas.to_enforce(schema, strict=True)
        rules.append(f"value: {values.value(enforced, enforced)}")
    if functions:
        answers.append("calls")
        rules += _calls(layout, functions, values)
    if layout.has_free_text:
        starts.append("UNFINISHED_THOUGHT")
        answers.append("TEXT")
        rules.append(f"TEXT: ANY & ~(GAP? ({' | '.join([opening, *map(literal, layout.bare_starts)])}) ANY)")
    return "\n".join([f"start: {' | '.join(starts)}", f"answer: {' | '.join(answers)}", *rules, *values.lines])


def from_gbnf(text: str) -> str:
    """Translate a grammar in llama.cpp's notation."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return str(gbnf_to_lark(text))
    except Exception as error:  # the translator raises no narrower class
        raise OptionError(f"grammar is not GBNF ({error!s:.200})", remedy="correct it") from None


def _calls(layout: Layout, functions: Sequence[Function], values: JsonRules) -> list[str]:
    """Return the rule `calls`, and the rules that it uses."""
    form = layout.form
    rules = []
    heads = []  # each spelling of a call's start, with the rule for the rest of that call
    for index, function in enumerate(functions):
        schema = schemas.to_enforce(function.parameters, strict=function.strict)
        if form.tags:
            rules.append(f"rest{index}: {tagged_arguments(function, schema, form, values)}")
        else:
            rules.append(f"rest{index}: {values.value(schema, schema)} {'ID?' * form.writes_ids} {literal(form.tail)}")
        heads += [(head, f"rest{index}") for head in form.heads_of(function.name)]

    def calls(skipped: int) -> str:
        return " | ".join(f"{literal(head[skipped:])} {rest}" for head, rest in heads)

    # The marker alone may be prose about calls, so the rule `marker` also takes the first character after it.
    marker = f"{literal(form.marker)} GAP? {literal(form.lead)}" if form.lead else literal(form.marker)
    first = f"{literal(form.opening[len(form.lead) :])} call" if form.opening else f"({calls(len(form.lead))})"
    more = f"({literal(form.separator)} GAP? call)*" if layout.several_calls else ""
    starts = [f"marker {'' if form.lead else 'GAP?'} {first} {more} {literal(form.closing)}"]
    for index, (head, rest) in enumerate(heads if layout.bare_starts else ()):
        rules.append(f"BARE{index}: GAP? {literal(head)}")
        starts.append(f"BARE{index} {rest}")
    return [
        *rules,
        f"calls: {' | '.join(starts)}",
        f"marker[lazy]: {f'(ANY {marker}) & TEXT' if layout.has_free_text else f'GAP? {marker}'}",
        f"call: {calls(0)}",
    ]
