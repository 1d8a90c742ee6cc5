"""Gemma 4's thinking and calls: their grammar, their parser, and the prompts that its template is made to write."""

import json
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_core import OptionError, Tokenizer
from runtime_core.answers import AnswerOptions, ChatPreprocessor
from runtime_core.answers.forms import GEMMA4, GEMMA4_THINK, Layout
from runtime_core.answers.grammar import write_grammar
from runtime_core.options.answers import Function
from tests.support import forms
from tests.support.forms import read, real_template
from tests.support.sweeps import sweep
from tests.test_conversations import TOOLS, assert_loses_nothing, conversation
from tests.test_json_grammar import CASES, matches

AUTO = Layout(form=GEMMA4, tags=GEMMA4_THINK, may_think=True, names=("f",), several_calls=True)
REQUIRED, AS_JSON = replace(AUTO, must_call=True), replace(AUTO, must_be_json=True)
Q = '<|"|>'
OPEN, THOUGHT = "<|channel>thought\n", "<|channel>thought\nHm.\n<channel|>"
CALL = f'<|tool_call>call:f{{a:{Q} "}}\\\n<|{Q}}}<tool_call|>'
CALLED = [("f", json.dumps({"a": ' "}\\\n<|'}))]


def allows(layout, text, parameters=None, *, strict=False):
    functions = [Function("f", parameters or {"type": "object"}, strict)]
    return matches(write_grammar(layout, functions, {"type": "array"} if layout.must_be_json else None), text)


def call_of(arguments):
    return f"<|tool_call>call:f{arguments.replace('`', Q)}<tool_call|>"


@pytest.mark.parametrize(
    ("layout", "text", "expected"),
    [
        (AUTO, " A <|tool_call> b\n", ("", " A <|tool_call> b\n", [])),
        (AUTO, f"{THOUGHT}Yes", ("Hm.", "Yes", [])),
        (AUTO, f"{OPEN}Unfinished", ("Unfinished", "", [])),
        (AUTO, f"<|channel>{THOUGHT}A <channel|>b{OPEN}<channel|><channel|>", ("Hm.", "A b", [])),
        (AUTO, f"{THOUGHT}Looking.\n{CALL}{CALL}", ("Hm.", "Looking.", 2 * CALLED)),
        (AUTO, f"{OPEN}Hm.\n{CALL}", ("Hm.", "", CALLED)),
        (REQUIRED, f"\n{CALL}", ("", "", CALLED)),
        (REQUIRED, f"{THOUGHT}\n{CALL}", ("Hm.", "", CALLED)),
        (REQUIRED, f"{OPEN}Hm.{CALL}", ("Hm.", "", CALLED)),
        (replace(REQUIRED, in_thought=True), f"Hm.<channel|>{CALL}", ("Hm.", "", CALLED)),
        (AS_JSON, f'{THOUGHT}["<channel|>"]', ("Hm.", '["<channel|>"]', [])),
        (AS_JSON, CALL, ("", "", CALLED)),
    ],
)
def test_an_answer_is_allowed_and_read(layout, text, expected):
    assert allows(layout, text)
    assert read(layout, text) == read(layout, text, 1) == expected


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (AUTO, CALL.replace(":f", ":g")),
        (AUTO, f"{OPEN}Hm.{call_of('{a:b}')}"),
        (replace(AUTO, several_calls=False), 2 * CALL),
        (REQUIRED, f"{THOUGHT}No"),
        (REQUIRED, f"{OPEN}Hm."),
        (AS_JSON, f"{THOUGHT}No"),
        (replace(AS_JSON, may_think=False), f"{THOUGHT}[]"),
    ],
)
def test_an_answer_is_forbidden(layout, text):
    assert not allows(layout, text)


def test_keys_may_be_quoted_and_null_may_be_pythons():
    text = call_of("""{ `a:b`: [None, null,-1.5e3, {}],'c-d':{"e f":true},\n g h:[] }""")
    assert allows(REQUIRED, text)
    [(_, arguments)] = read(REQUIRED, text, 1)[2]
    assert json.loads(arguments) == {"a:b": [None, None, -1500, {}], "c-d": {"e f": True}, "g h": []}


def _written(value):
    """With every key quoted, since these may be any text."""
    match value:
        case dict():
            return "{" + ",".join(f"`{key}`:{_written(each)}" for key, each in value.items()) + "}"
        case list():
            return f"[{','.join(map(_written, value))}]"
    return f"`{value}`" if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize("examples", sweep([60, 3000], usually=[60]))
def test_generated_schemas(examples):
    @settings(max_examples=examples)
    @given(case=CASES, other=CASES, size=st.integers(1, 9))
    def check(case, other, size):
        schema, value = case
        parameters = {"type": "object", "properties": {"v": {"$ref": "#/$defs/v"}}, "$defs": {"v": schema}}
        assert allows(REQUIRED, text := call_of(f"{{v:{_written(value)}}}"), parameters)
        assert json.loads(read(REQUIRED, text, size)[2][0][1]) == {"v": value}
        if allows(REQUIRED, call_of(f"{{v:{_written(other[1])}}}"), parameters):
            jsonschema.validate(other[1], schema)

    check()


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "unenforced"),
    [
        ({"enum": ["a", 1, None, [2]]}, "`a`", "`b`", None),
        ({"enum": [{":": 1}, 2], "type": "object"}, "{`:`:1}", "2", None),
        ({"type": "string", "anyOf": [{"minLength": 2}, {"const": "a"}]}, "`bc`", "`b`", None),
        ({"type": "array", "maxItems": 0}, "[]", "1", "maxItems"),
        ({"type": "string", "pattern": "^a", "maxLength": 2}, "`ab`", "`abc`", "pattern"),
        ({"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": "null"}}, "[`a`]", "1", "items"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[`a`]", "1", "oneOf"),
        ({"allOf": [{"type": "object"}, {"required": ["a"]}], "type": "object"}, "{a:`b`}", '"a"', "allOf"),
        ({"$ref": "#/properties/w", "type": "string"}, "`a`", '"a"', "ref"),
    ],
)
def test_what_only_json_could_enforce_is_loosened_or_refused(schema, valid, invalid, unenforced):
    parameters = {"type": "object", "properties": {"v": schema, "w": {"type": "string"}}}
    assert allows(REQUIRED, call_of(f"{{v:{valid}}}"), parameters, strict=not unenforced)
    assert not allows(REQUIRED, call_of(f"{{v:{invalid}}}"), parameters)
    if unenforced:
        with pytest.raises(OptionError, match=f"the tool f is strict, and .?{unenforced} cannot be enforced"):
            allows(REQUIRED, "", parameters, strict=True)


@given(
    pieces=st.lists(st.sampled_from([OPEN, "<|channel>", "<channel|>", CALL, "<|", " ", "\n", "a", "thou"])),
    layout=st.sampled_from([AUTO, AS_JSON, replace(AUTO, in_thought=True), replace(AUTO, names=())]),
    size=st.integers(1, 9),
    cut=st.integers(0, 20),
)
def test_however_the_text_is_cut_the_reply_is_the_same(pieces, layout, size, cut):
    text = "".join(pieces)[: -cut or None]
    assert read(layout, text, size) == read(layout, text)


@pytest.fixture(scope="module", params=[pytest.param(forms.GEMMA, id="small"), real_template("google-gemma-4-31B-it")])
def preprocessor(request, tiny):
    return ChatPreprocessor(Tokenizer(tiny, chat_template=request.param), 384)


def test_calls_results_and_texts_are_one_turn_in_the_order_of_their_writing(preprocessor):
    assert_loses_nothing(preprocessor)
    messages, _ = conversation("user", "assistant", "1+", "tool")
    messages[2]["reasoning_content"] = "Hm."
    turn = "Text1.\n\nText3.<|tool_call>call:look_up{key:`Text2.`}<tool_call|>"
    turn = f"{turn}<|tool_response>response:look_up{{value:`Text4.`}}<tool_response|>".replace("`", Q)
    prompt, layout = preprocessor.chat(messages, AnswerOptions(tools=TOOLS))
    assert prompt.endswith(f"<|turn>model\n{THOUGHT}{turn}")
    assert (layout.form, layout.tags, layout.several_calls) == (GEMMA4, GEMMA4_THINK, True)
    prompt, _ = preprocessor.chat([*messages, {"role": "user", "content": "And?"}], AnswerOptions(tools=TOOLS))
    assert f"{turn}<turn|>\n<|turn>user\nAnd?" in prompt


@pytest.mark.parametrize(
    ("arguments", "thinks"),
    [
        ({}, False),
        ({"enable_thinking": True}, True),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "low", "enable_thinking": False}, False),
    ],
)
def test_it_thinks_if_asked(arguments, thinks, preprocessor):
    prompt, layout = preprocessor.chat(conversation("user")[0], AnswerOptions(chat_template_kwargs=arguments))
    assert ("<|think|>" in prompt, layout.may_think, layout.in_thought) == (thinks, thinks, False)


def test_a_property_that_is_named_like_a_keyword_is_shown(preprocessor):
    parameters = {"properties": {"description": {"type": "string", "description": "Of the task."}}}
    options = AnswerOptions(tools=[{"name": "f", "parameters": parameters | {"required": ["description"]}}])
    prompt, _ = preprocessor.chat(conversation("user")[0], options)
    assert ("Of the task." in prompt, "qz" in prompt) == (True, False)
