"""gpt-oss's Harmony: its grammar, its parser, and the prompts that its template is made to write."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime_core import OptionError, Tokenizer
from runtime_core.answers import AnswerOptions, ChatPreprocessor
from runtime_core.answers.forms import HARMONY, Layout
from runtime_core.answers.grammar import write_grammar
from tests.support import forms
from tests.support.forms import read, real_template
from tests.test_conversations import TOOLS, assert_loses_nothing, conversation
from tests.test_json_grammar import matches

FUNCTIONS = AnswerOptions(tools=[*TOOLS, {"name": "look"}]).functions()
AUTO = Layout(form=HARMONY, may_think=True, names=("look_up", "look"))
REQUIRED, AS_JSON = replace(AUTO, must_call=True), replace(AUTO, must_be_json=True)
NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
KEY = '{"key": "}<|end|>"}'
CALL = f"<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{KEY}"
CALLED = [("look_up", KEY)]


def allows(layout, text):
    schema = {"type": "array"} if layout.must_be_json else None
    return matches(write_grammar(layout, FUNCTIONS if layout.names else [], schema), text)


@pytest.mark.parametrize(
    ("layout", "text", "expected"),
    [
        (AUTO, f"{FINAL}Yes <|", ("", "Yes <|", [])),
        (AUTO, f"{THOUGHT}{FINAL}Use to=functions.look", ("Hm.", "Use to=functions.look", [])),
        (AUTO, f"{THOUGHT}{THOUGHT}{COMMENTARY}So{NEXT}{FINAL}Yes<|end|>", ("Hm.\n\nHm.", "So\n\nYes", [])),
        (AUTO, f"{ANALYSIS}Unfinished", ("Unfinished", "", [])),
        (AUTO, f"<|channel|>commentary to=assistant{THOUGHT}<|channel|>final code<|message|>1", ("Hm.", "1", [])),
        (AUTO, f"{THOUGHT}{COMMENTARY}Looking.{NEXT}{CALL}", ("Hm.", "Looking.", CALLED)),
        (AUTO, f" to=functions.look_up<|channel|>commentary json<|message|>{KEY}", ("", "", CALLED)),
        (AUTO, f"{THOUGHT} to=functions.look<|channel|>analysis<|message|>{{}}", ("Hm.", "", [("look", "{}")])),
        (REQUIRED, f"{THOUGHT}{CALL}", ("Hm.", "", CALLED)),
        (REQUIRED, f"<|channel|>analysis to=functions.look_up<|message|>{KEY}", ("", "", CALLED)),
        (AS_JSON, f'{THOUGHT}<|channel|>final <|constrain|>json<|message|>["<|end|>"]', ("Hm.", '["<|end|>"]', [])),
        (AS_JSON, f"{THOUGHT}{CALL}", ("Hm.", "", CALLED)),
        (replace(AS_JSON, in_final=True), "[1]", ("", "[1]", [])),
        (replace(AUTO, in_final=True), f" so.{NEXT}{CALL}", ("", " so.", CALLED)),
    ],
)
def test_an_answer_is_allowed_and_read(layout, text, expected):
    assert allows(layout, text)
    assert read(layout, text) == read(layout, text, 1) == expected


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (AUTO, CALL.replace("look_up", "other")),
        (AUTO, CALL.replace("key", "other")),
        (AUTO, f"{ANALYSIS}Hm.{CALL}"),
        (AUTO, "<|channel|>analysis to=python<|message|>print(1)"),
        (replace(AUTO, names=()), CALL),
        (replace(AUTO, may_think=False), f"{THOUGHT}{FINAL}Yes"),
        (REQUIRED, f"{THOUGHT}{FINAL}No"),
        (REQUIRED, f"{ANALYSIS}Hm."),
        (AS_JSON, f"{THOUGHT}{FINAL}No"),
        (AS_JSON, f"{ANALYSIS}[1]"),
        (AS_JSON, f"{COMMENTARY}So{NEXT}{FINAL}[1]"),
    ],
)
def test_an_answer_is_forbidden(layout, text):
    assert not allows(layout, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No header", ("", "No header", [])),
        (f"{ANALYSIS}Hm.{FINAL}Yes", ("Hm.", "Yes", [])),
        (f"{THOUGHT}<|channel|>commentary to=python <|constrain|>code<|message|>1 + 1", ("Hm.\n\n1 + 1", "", [])),
        (f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
    ],
)
def test_what_a_model_may_write_with_no_grammar_is_read(text, expected):
    assert read(Layout(form=HARMONY), text) == expected


@given(
    pieces=st.lists(st.sampled_from([ANALYSIS, COMMENTARY, FINAL, NEXT, "<|end|>", CALL, "<|", " ", "\n", "a", "to"])),
    layout=st.sampled_from([AUTO, AS_JSON, replace(AUTO, in_final=True), Layout(form=HARMONY)]),
    size=st.integers(1, 9),
)
def test_however_the_text_is_cut_the_reply_is_the_same(pieces, layout, size):
    assert read(layout, "".join(pieces), size) == read(layout, "".join(pieces))


@pytest.fixture(scope="module", params=[pytest.param(forms.HARMONY, id="small"), real_template("openai-gpt-oss-120b")])
def preprocessor(request, tiny):
    return ChatPreprocessor(Tokenizer(tiny, chat_template=request.param), 384)


def test_earlier_turns_go_back_into_their_channels(preprocessor):
    assert_loses_nothing(preprocessor)
    messages, _ = conversation("user", "2+", "tool", "tool")
    messages[1]["reasoning_content"] = "Hm."
    calls = (
        f' to=functions.look_up<|channel|>commentary json<|message|>{{"key": "Text{call}."}}<|call|>'
        f'<|start|>functions.look_up to=assistant{COMMENTARY}"Text{call + 3}."{NEXT}'
        for call in (1, 2)
    )
    expected = f"Text0.{NEXT}{THOUGHT}{COMMENTARY}Text3.{NEXT}{''.join(calls)}"
    assert preprocessor.chat(messages, AnswerOptions(tools=TOOLS))[0].endswith(expected)


def test_a_result_without_a_call_and_an_answer_with_its_headers_are_taken(preprocessor):
    messages = [{"role": "tool", "content": "Found."}, {"role": "assistant", "content": f"{THOUGHT}{FINAL}Yes"}]
    prompt, _ = preprocessor.chat(messages, AnswerOptions())
    assert prompt.endswith(f"user<|message|><tool_response>\nFound.\n</tool_response>{NEXT}{FINAL}Yes{NEXT}")


@pytest.mark.parametrize(
    ("arguments", "tools", "effort", "end"),
    [
        ({}, None, "medium", NEXT),
        ({"reasoning_effort": "minimal"}, None, "low", NEXT),
        ({"reasoning_effort": "max"}, TOOLS, "high", NEXT),
        ({"reasoning_effort": "none"}, None, "low", NEXT + FINAL),
        ({"enable_thinking": False}, TOOLS, "low", NEXT + ANALYSIS + NEXT),
    ],
)
def test_an_effort_becomes_one_that_the_model_knows(arguments, tools, effort, end, preprocessor):
    options = AnswerOptions(tools=tools, chat_template_kwargs=arguments)
    prompt, layout = preprocessor.chat(conversation("user")[0], options)
    assert f" {effort}" in prompt.partition("<|end|>")[0]
    assert prompt.endswith(f"Text0.{end}")
    assert (layout.may_think, layout.in_final) == (end == NEXT, end.endswith(FINAL))


def test_an_unknown_effort_is_refused(preprocessor):
    with pytest.raises(OptionError, match="unknown reasoning_effort 'hihg'"):
        preprocessor.chat(conversation("user")[0], AnswerOptions(chat_template_kwargs={"reasoning_effort": "hihg"}))


def test_a_continued_answer_and_a_gbnf_grammar_begin_in_the_final_channel(preprocessor):
    messages, _ = conversation("user", "assistant")
    prompt, layout = preprocessor.chat(messages, AnswerOptions(continue_final_message=True))
    assert (prompt.endswith(f"{FINAL}Text1."), layout.in_final) == (True, True)
    prompt, layout = preprocessor.chat(messages[:1], AnswerOptions(grammar='root ::= "a"'))
    assert (prompt.endswith(NEXT + FINAL), layout.in_final) == (True, True)


def test_the_model_sees_what_lies_behind_references_and_optional_values(preprocessor):
    node = {"type": "object", "properties": {"inner_name": {"type": "string"}, "next": {"$ref": "#/$defs/Node"}}}
    properties = {
        "node": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]},
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
    }
    tool = {"name": "f", "parameters": {"properties": properties, "$defs": {"Node": node}}}
    prompt, _ = preprocessor.chat(conversation("user")[0], AnswerOptions(tools=[tool]))
    assert "inner_name" in prompt.partition("level")[0]
    assert "You can call" not in prompt
