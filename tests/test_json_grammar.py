"""A schema's grammar allows every spelling of a valid value, and nothing invalid. `jsonschema` is the judge."""

import enum
import json
from typing import Annotated, Literal

import jsonschema
import llguidance
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_core.answers.forms import Layout
from runtime_core.answers.gbnf import from_gbnf
from runtime_core.answers.grammar import write_grammar
from tests.support.sweeps import sweep

BYTES = llguidance.LLTokenizer("byte")
TEXT = st.text('ab é"\\/\n\x7f\U0001f999', max_size=3)
SCALARS = st.one_of(
    st.tuples(st.just({"type": "string", "title": "A text", "format": "path"}), TEXT),
    st.tuples(st.just({"type": "integer", "minimum": -5}), st.integers(-5, 500)),
    st.tuples(st.just({"type": ["number", "null"]}), st.sampled_from([None, 1, -2.5, 1e-7])),
    st.tuples(st.just({"type": "number", "minimum": 0, "maximum": 3e17}), st.sampled_from([0, 2.5e-05, 3e17, 0.5])),
    st.tuples(st.just({"type": "number", "exclusiveMaximum": -2e-7}), st.sampled_from([-2.5e-07, -1e16, -1])),
    st.tuples(st.just({"type": "number"}), st.sampled_from([3.1e17, -2e-7, -1e-9])),
    st.tuples(st.just({"type": "string", "maxLength": 3}), TEXT),
    st.tuples(st.just({"type": "boolean"}), st.booleans()),
    st.tuples(st.just({}), st.sampled_from([1, "é", [{"b": 1, "a": [None]}]])),
    st.lists(TEXT, min_size=1, max_size=3).map(lambda texts: ({"enum": texts}, texts[-1])),
)


@st.composite
def objects(draw, inner):
    members = draw(st.dictionaries(TEXT, inner, max_size=4))
    written = draw(st.permutations(list(members)))[draw(st.integers(0, 2)) :]
    schema = {"type": "object", "properties": {key: schema for key, (schema, _) in members.items()}}
    schema |= {"required": written[draw(st.integers(0, 2)) :], "additionalProperties": draw(st.booleans())}
    extra = {"more": [1]} if schema["additionalProperties"] and draw(st.booleans()) else {}
    return schema, extra | {key: members[key][1] for key in written}


def compounds(inner):
    arrays = st.tuples(inner, st.integers(0, 3)).map(
        lambda both: (
            {"type": "array", "items": both[0][0], "minItems": both[1] // 2, "maxItems": 3},
            both[1] * [both[0][1]],
        )
    )
    choices = st.tuples(inner, inner).map(lambda both: ({"anyOf": [both[0][0], both[1][0]]}, both[1][1]))
    return objects(inner) | arrays | choices


CASES = st.recursive(SCALARS, compounds, max_leaves=8)
SPELLINGS = st.fixed_dictionaries(
    {
        "indent": st.sampled_from([None, 0, 2, 4, "\t"]),
        "separators": st.sampled_from([(",", ":"), (", ", ": "), (",", " : ")]),
        "ensure_ascii": st.booleans(),
    }
)


def allows(schema, text):
    return matches(write_grammar(Layout(must_be_json=True), [], schema), text)


def matches(grammar, text):
    matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("examples", sweep([150, 5000], usually=[150]))
def test_generated_schemas(examples):
    @settings(max_examples=examples)
    @given(case=CASES, other=CASES, spelling=SPELLINGS, by_reference=st.booleans())
    def check(case, other, spelling, by_reference):
        schema, value = case
        schema = {"$ref": "#/$defs/all", "$defs": {"all": schema}} if by_reference else schema
        jsonschema.validate(value, schema)
        assert allows(schema, text := json.dumps(value, **spelling))
        assert allows(schema, text.replace("/", "\\/"))
        if allows(schema, json.dumps(other[1])):
            jsonschema.validate(other[1], schema)

    check()


TREE = {"type": "object", "properties": {"n": {"type": "integer"}, "in": {"type": "array", "items": {"$ref": "#"}}}}


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ('{"in": [{"in": [], "n": 2}], "n": 1}', True),
        ('{"in": [{"in": []}], "n": 1}', False),
        ('{"n": 1, "n": 1}', False),
        ('{"n": 1, "other": 1}', False),
        ('{"n": 1,}', False),
        ("{}", False),
    ],
)
def test_required_repeated_and_unlisted_properties(text, is_allowed):
    assert allows(TREE | {"required": ["n"]}, text) == is_allowed


def test_an_escape_of_a_printable_character_in_any_object():
    assert allows({"type": "object"}, '{"name": "Jos\\u00e9 Garc\\u00eda"}')


@pytest.mark.parametrize(
    ("text", "is_allowed"), [("2.5e-03", True), ("5E-3", True), ("5.1e-03", False), ("1e-4", False), ("1.1e-4", True)]
)
def test_an_exponent_at_the_edge_of_a_range(text, is_allowed):
    assert allows({"type": "number", "exclusiveMinimum": 0.0001, "maximum": 0.005}, text) == is_allowed


def test_an_exponent_where_only_one_of_two_choices_is_bounded():
    free, bounded = ({"properties": {"a": {"type": "number", **more}}} for more in ({}, {"minimum": 0}))
    assert allows({"anyOf": [free | {"required": ["b"]}, bounded]}, '{"a": 2.5e-05}')


def test_what_pydantic_and_openapi_write():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: int

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Home(pydantic.BaseModel):
        pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
        meals: dict[enum.Enum("Day", {"monday": "monday"}), int]

    text = '{"meals": {"monday": 2}, "pet": {"lives": 9, "kind": "cat"}}'
    assert allows(Home.model_json_schema(), text)
    assert not allows(Home.model_json_schema(), text.replace("monday", "never"))
    assert allows(Home.model_json_schema() | {"$id": "https://example.com/home"}, text)
    assert allows({"$ref": "#/components/schemas/A", "components": {"schemas": {"A": {"type": "null"}}}}, "null")


@pytest.mark.parametrize(
    ("grammar", "allowed", "forbidden"),
    [
        ('root ::= word "s."\nword ::= [a-z ]+', "cats.", "cat."),
        ('root ::= word "s." root?\nword ::= [a-z ]+', "cats.dogs.", "cat."),
        ('root ::= ("a" | "ab") "bc" | "(" root ")"', "(abc)", "(ac)"),
        (r'root ::= "\u00e9\[" [\u0100-\u01ff&] . "x"{0} ""', "é[Ā\n", "é[Ā\nx"),
    ],
)
def test_gbnf_allows_just_what_it_describes(grammar, allowed, forbidden):
    assert (matches(from_gbnf(grammar), allowed), matches(from_gbnf(grammar), forbidden)) == (True, False)
