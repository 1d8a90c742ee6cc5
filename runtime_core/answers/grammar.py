"""Writes an answer's layout as a grammar, in llguidance's dialect of Lark.

llguidance's lexer is greedy and never backtracks. So the terminal for free text excludes anything that begins like
thinking or a bare call, and the rules that end at a tag or a marker are lazy.
"""

from collections.abc import Sequence

from runtime_core.answers import schemas
from runtime_core.answers.forms import GEMMA4, HARMONY, Layout, pieces_of
from runtime_core.answers.gemma.grammar import gemma_rules
from runtime_core.answers.harmony.grammar import harmony_rules
from runtime_core.answers.json_rules import JsonRules
from runtime_core.answers.scalars import literal
from runtime_core.answers.tagged import tagged_arguments
from runtime_core.options.answers import Function, Schema

_TERMINALS = ["ANY: /(?s:.*)/", r"GAP: /[ \n]{1,4}/", r"BLANK: /[ \t\r\n]{1,32}/", 'ID: /, "id": "[A-Za-z0-9]{9}"/']


def write_grammar(layout: Layout, functions: Sequence[Function], schema: Schema | None) -> str:
    values = JsonRules()
    writers = {HARMONY: harmony_rules, GEMMA4: gemma_rules}
    rules = [*_TERMINALS]
    has_value = schema is not None and not layout.must_call
    if schema is not None and has_value:
        enforced = schemas.to_enforce(schema, strict=True)
        rules.append(f"value: {values.value(enforced, enforced)}")
    rules += writers.get(layout.form, _marker_rules)(layout, functions, values, has_value=has_value)
    return "\n".join([*rules, *values.lines])


def _marker_rules(layout: Layout, functions: Sequence[Function], values: JsonRules, *, has_value: bool) -> list[str]:
    """Return the rule `start`, and the rules that it uses. With `has_value`, the answer may be the rule `value`."""
    opening, closing = map(literal, layout.tags)
    rules = []
    starts = [] if layout.in_thought else ["answer"]  # the alternatives of the rule `start`
    answers = []  # those of `answer`, which is what follows any thinking
    if thinks := layout.in_thought or layout.may_think or layout.has_free_text:
        starts.append("thought answer")
        rules.append(f"UNFINISHED_THOUGHT: {'' if layout.in_thought else f'GAP? {opening}'} ANY")
        rules.append(f"thought[lazy]: UNFINISHED_THOUGHT {closing}")
    if has_value:
        answers.append("value")
        if thinks:
            starts.append("thought GAP value")
    if functions:
        answers.append("calls")
        rules += _calls(layout, functions, values)
    if layout.has_free_text:
        starts.append("UNFINISHED_THOUGHT")
        answers.append("TEXT")
        rules.append(f"PROSE: ANY & ~(GAP? ({' | '.join([opening, *map(_spaced, layout.bare_starts)])}) ANY)")
        unknown_name = rf"ANY {literal(layout.form.marker)} /\n?\w/ ANY"
        rules.append(f"TEXT: PROSE & ~({unknown_name})" if functions and not layout.form.lead else "TEXT: PROSE")
    return [f"start: {' | '.join(starts)}", f"answer: {' | '.join(answers)}", *rules]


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
            tail = " ".join(f"BLANK? {literal(piece)}" for piece in form.tail.split())
            rules.append(f"rest{index}: {values.value(schema, schema)} {'ID?' * form.writes_ids} {tail}")
        heads += [(head, f"rest{index}") for head in form.heads_of(function.name)]

    def call(written: str = "") -> str:
        """The calls whose heads begin with what is `written` already, from there on."""
        rests = [(_spaced(head, len(written)), rest) for head, rest in heads if head.startswith(written)]
        return " | ".join(f"{values.named(head, 'J') if head else ''} {rest}" for head, rest in rests)

    separator, closing = literal(form.separator.strip()), literal(form.closing.strip())
    more = f"({f'BLANK? {separator}' if separator else ''} BLANK? call)*" if layout.several_calls else ""
    end = f"{more} {f'BLANK? {closing}' if closing else ''}"
    starts = []
    for index, (marker, lead) in enumerate(layout.triggers):
        gap = "GAP?" if form.lead else r'"\n"?'
        trigger = f"{literal(marker)} {gap} {literal(lead)}" if marker else literal(lead)
        rules.append(
            f"trigger{index}[lazy]: {f'(ANY {trigger}) & PROSE' if layout.has_free_text else f'GAP? {trigger}'}"
        )
        first = f"{literal(form.opening.removeprefix(lead))} BLANK? call" if form.opening else f"({call(lead)})"
        starts.append(f"trigger{index} {first} {end}")
    for index, (head, rest) in enumerate(heads if layout.bare_starts else ()):
        rules.append(f"BARE{index}: GAP? {_spaced(head)}")
        starts.append(f"BARE{index} {rest}")
    return [*rules, f"calls: {' | '.join(starts)}", f"call: {call()}"]


def _spaced(head: str, skipped: int = 0) -> str:
    """A head without its first characters, and with any white space between its pieces."""
    first, *others = pieces_of(head)
    return " BLANK? ".join([literal(first[skipped:]), *map(literal, others)]).strip()
