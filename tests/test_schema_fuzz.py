"""Any schema, however odd, gives a valid answer or an `OptionError`. `nox -s fuzz` tries many more than CI does."""

import contextlib
import json

import jsonschema
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from runtime_core import LLM, OptionError, PromptTooLong
from tests.support.sweeps import sweep

NAMES = st.sampled_from(["a", "b", "é", "", '"', "$ref", "type"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 3) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
COUNTS = st.sampled_from([0, 1, 2, 3, 70, 10**5, 10**12, -1])
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
REFERENCES = st.sampled_from(["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "a/s", "#/$defs/a/items"])
PATTERNS = st.sampled_from(["^a+$", "b", r"\bv", "(?=a)", "(a|b)*a(a|b){30}", "((a{99}){99}){99}", "[", "^$"])
ASSERTIONS = {
    "type": TYPES | st.lists(TYPES, max_size=3, unique=True),
    "required": st.lists(NAMES, max_size=2, unique=True),
    "enum": st.lists(DATA, max_size=3),
    "const": DATA,
    "$ref": REFERENCES,
    "$id": st.sampled_from(["/s", "/a/s"]),
    "pattern": PATTERNS,
    "format": st.sampled_from(["date", "path"]),
    "uniqueItems": st.booleans(),
    **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"], COUNTS),
    **dict.fromkeys(["minimum", "exclusiveMaximum", "multipleOf"], COUNTS),
}


def with_keywords(keywords):
    """A few of the keywords, each now and then with a value of the wrong kind."""
    pairs = [
        st.tuples(st.just(name), st.integers(0, 19).flatmap(lambda n, right=right: right if n < 19 else DATA))
        for name, right in keywords.items()
    ]
    return st.lists(st.one_of(pairs), max_size=4).map(dict)


def compounds(inner):
    nested = dict.fromkeys(["items", "additionalProperties", "not"], inner)
    nested |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], st.lists(inner, min_size=1, max_size=3))
    nested |= dict.fromkeys(["properties", "$defs"], st.dictionaries(NAMES, inner, max_size=3))
    return st.builds(dict.__or__, with_keywords(ASSERTIONS), with_keywords(nested))


SCHEMAS = compounds(st.recursive(st.booleans() | with_keywords(ASSERTIONS), compounds, max_leaves=6))
TAGGED = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}<tool_call>"
    "{{ c.function.name }}{% for key, value in c.function.arguments | items %}<k>{{ key }}</k><v>{{ value }}</v>"
    "{% endfor %}</tool_call>{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module", params=[None, TAGGED], ids=["json", "tagged"])
def llm(tiny, request):
    with LLM(tiny, device="numpy", threads=1, chat_template=request.param) as loaded:
        yield loaded


def assert_valid(text, schema):
    """Where the judge cannot read the schema either, the text need only be JSON."""
    value, judge = json.loads(text), jsonschema.Draft202012Validator(schema)
    errors = []
    with contextlib.suppress(Exception):
        judge.check_schema(schema)
        errors = list(judge.iter_errors(value))
    assert not errors or json.dumps(schema).count('"$id"') > 1  # two parts may not have the same id


@pytest.mark.parametrize("examples", sweep([8, 500], usually=[8]))
def test_generated_schemas(examples, llm):
    closers = {token: 6 for text in '"}]' for token in llm.tokenize(text)}  # so that most answers end
    options = {"max_tokens": 60, "temperature": 1, "seed": 0, "logit_bias": closers}

    @settings(max_examples=examples, phases=[Phase.generate])  # each example starts a process, so none is shrunk
    @given(schema=SCHEMAS, strict=st.booleans())
    def check(schema, strict):
        with contextlib.suppress(OptionError):
            result = llm.generate("a", response_format={"type": "json_schema", "schema": schema}, **options)
            if result.finish_reason == "stop":
                assert_valid(result.text, schema)
        parameters = schema | {"type": "object"}
        tools = [{"name": "f", "parameters": parameters, "strict": strict}]
        try:
            result = llm.chat([{"role": "user", "content": "a"}], tools=tools, tool_choice="required", **options)
        except PromptTooLong:
            return
        except OptionError as error:
            is_excused = strict or "to compile" in str(error)
        else:
            is_excused = True
            for call in result.reply.tool_calls if result.finish_reason == "tool_calls" else ():
                assert_valid(call.arguments, parameters if strict else {"type": "object"})
        assert is_excused, "a tool that is not strict was refused"

    check()
