"""A schema's grammar allows every spelling of a valid value, and nothing invalid. `jsonschema` is the judge."""

import json

import jsonschema
import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_core.answers.forms import Layout
from runtime_core.answers.grammar import write_grammar
from tests.support.sweeps import sweep

BYTES = llguidance.LLTokenizer("byte")
TEXT = st.text('ab é"\\/\n\U0001f999', max_size=3)
SCALARS = st.one_of(
    st.tuples(st.just({"type": "string", "title": "A text", "format": "path"}), TEXT),
    st.tuples(st.just({"type": "integer", "minimum": -5}), st.integers(-5, 500)),
    st.tuples(st.just({"type": ["number", "null"]}), st.sampled_from([None, 1, -2.5, 1e-7])),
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
    matcher = llguidance.LLMatcher(BYTES, write_grammar(Layout(must_be_json=True), [], schema), log_level=0)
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
        assert allows(schema, json.dumps(value, **spelling))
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
