"""JSON, thinking and tool calls. A random model is the harshest test of a grammar, and `jsonschema` is the judge."""

import json
import pathlib
import re
import threading

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from runtime_core import LLM, OptionError, Overloaded, PromptError, Reply
from runtime_core.answers import ReplyReader, compiler
from runtime_core.answers.forms import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS, Layout
from tests.support.scripts import follow
from tests.support.tiny import VOCAB_SIZE, save_tiny

ASK = [{"role": "user", "content": "Weather?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    },
    "required": ["city"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
_TURNS = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}{# tool_calls "


def _tagged(before_name, after_name, before_key, before_value, after_value, end):
    """A template that writes each argument between tags."""
    argument = f"{before_key}{{{{ key }}}}{before_value}{{{{ value }}}}{after_value}"
    arguments = f"{{% for key, value in c.function.arguments | items %}}{argument}{{% endfor %}}"
    start = "<tool_call>\n" if end else "<tool_call>"
    call = f"{start}{before_name}{{{{ c.function.name }}}}{after_name}{arguments}{end}</tool_call>"
    turn = f"<|turn|>{{{{ m.content }}}}{{% for c in m.tool_calls %}}{{{{ '\\n' }}}}{call}{{% endfor %}}<|stop|>"
    return f"{{{{ tools | tojson }}}}{{% for m in messages %}}{turn}{{% endfor %}}"


TEMPLATES = {
    "hermes": _TURNS + "<tool_call> </think> #}",
    "llama3": _TURNS + 'ipython "parameters": #}',
    "mistral": _TURNS + "[TOOL_CALLS] #}",
    "mistral args": _TURNS + "[TOOL_CALLS] [ARGS] #}",
    "ignorant": None,
    "granite": _TURNS + "<|tool_call|> followed by a JSON list #}",
    "xml": _tagged("<function=", ">\n", "<parameter=", ">\n", "\n</parameter>\n", "</function>\n"),
    "keys and values": _tagged("", "\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", ""),
}
TRICKY = '{"city": "\\"}<é\\\\"}'
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {TRICKY}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "llama3": f'{{"name": "weather", "parameters": {TRICKY}}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {TRICKY}, "id": "abcdefgh1"}}, '
    '{"name": "now", "arguments": {}}]',
    "mistral args": f"[TOOL_CALLS]weather[ARGS]{TRICKY}[TOOL_CALLS]now[ARGS]{{}}",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Some markers are special tokens, one is an added token, the others are spelt out, and the head is padded."""
    folder = save_tiny(tmp_path_factory.mktemp("answers"), vocab_size=VOCAB_SIZE + 16)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "</think>"])
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def load(model):
    opened = []

    def load(template=None, **options):
        opened.append(LLM(model, device="numpy", chat_template=TEMPLATES.get(template, template), **options))
        return opened[-1]

    yield load
    for llm in opened:
        llm.close()


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 5}, {"top_k": 3, "top_p": 0.9}], ids=str)
def test_every_answer_fits_its_schema_and_a_draft_changes_nothing(sampling, load, model):
    options = AS_JSON | sampling | {"seed": 1, "ignore_eos": True, "logit_bias": {5: float("-inf")}}
    prompts = [[token] for token in range(3, 9)]
    plain = load().generate_batch(prompts, **options)
    for result in plain:
        jsonschema.validate(json.loads(result.text), SCHEMA | {"additionalProperties": False})
        assert result.finish_reason == "stop"
    drafted = load(draft=model).generate_batch(prompts, **options, num_assistant_tokens=3)
    assert [result.token_ids for result in drafted] == [result.token_ids for result in plain]
    assert sum(result.timings["draft_n"] for result in drafted) > 50


def test_a_value_that_could_go_on_ends_with_an_end_token_and_spaces_are_bounded(load, monkeypatch):
    follow(monkeypatch, llm := load(), "12")
    result = llm.generate("a", temperature=1, response_format={"type": "json_object", "schema": {"type": "integer"}})
    assert (result.text, result.token_ids[-1]) == ("12", 1)
    follow(monkeypatch, llm, "{" + 200 * " ")
    result = llm.generate("a", temperature=1, max_tokens=90, response_format={"type": "json_object"})
    assert result.text.startswith("{")
    assert not result.text.startswith("{" + 20 * " ")


def test_a_sentencepiece_vocabulary_spells_what_is_forced(tiny_copy):
    pieces = ["<|start|>", "<|stop|>", "<|turn|>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁{"city}']
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    with LLM(tiny_copy, device="numpy") as llm:
        result = llm.chat(ASK, response_format={"type": "json_object", "schema": {"const": "a é <|turn|>"}})
    assert json.loads(result.text) == "a é <|turn|>"


@pytest.mark.parametrize("template", [*WRITTEN, "ignorant"])
def test_a_call_that_is_required_or_named_is_valid_whatever_the_model(template, load):
    llm, named = load(template), {"type": "function", "function": {"name": "weather"}}
    no_thought = {llm.tokenize("<think>")[0]: -100}
    for seed, choice in enumerate(4 * ["required", named]):
        options = {"temperature": 2, "seed": seed, "parallel_tool_calls": False, "logit_bias": no_thought}
        result = llm.chat(ASK, tools=TOOLS, tool_choice=choice, **options)
        ((name, arguments),) = calls(result.reply)
        assert (result.finish_reason, result.reply.content) == ("tool_calls", "")
        assert name == "weather" or (choice, name, json.loads(arguments)) == ("required", "now", {})
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "weather" else {})


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("template", WRITTEN)
def test_each_form_is_allowed_and_read(template, choice, load, monkeypatch):
    follow(monkeypatch, llm := load(template), WRITTEN[template])
    request = llm.submit(ASK, tools=TOOLS, tool_choice=choice, temperature=1)
    result = request.result()
    assert (result.text, result.finish_reason) == (WRITTEN[template], "tool_calls")
    assert calls(result.reply) == [("weather", TRICKY), ("now", "{}")][: 1 if template == "llama3" else 2]
    assert Reply.joined(chunk.reply for chunk in request) == result.reply
    assert len({call.id for call in result.reply.tool_calls}) == len(result.reply.tool_calls)


@pytest.mark.parametrize(
    ("template", "options", "text", "reasoning", "content", "names"),
    [
        ("hermes", {}, " A <tool_call> b\n", "", " A <tool_call> b\n", []),
        ("hermes", {}, "<think>\nHm.\n</think>\n\nYes <think>", "Hm.", "Yes <think>", []),
        ("hermes", {}, "<think>Cut off", "Cut off", "", []),
        ("<think>\n", {}, "Hm.</think> Yes", "Hm.", "Yes", []),
        ("hermes", AS_JSON, '<think>Hm.</think>\n\n{"city": "</think>"}', "Hm.", '{"city": "</think>"}', []),
        ("hermes", {"tools": TOOLS}, "Use <tool_call> tags", "", "Use <tool_call> tags", []),
        ("hermes", {"tools": TOOLS}, "<tool_call>\n", "", "<tool_call>\n", []),
        ("hermes", {"tools": TOOLS}, "<think>Unfinished", "Unfinished", "", []),
        ("llama3", {"tools": TOOLS}, '{"type": "function", "name": "now", "parameters": {}}', "", "", ["now"]),
        ("llama3", {"tools": TOOLS}, '{\n  "name": "now",\n  "parameters": {}\n}', "", "", ["now"]),
        ("hermes", {"tools": TOOLS}, 2 * '<tool_call>{"name":"now","arguments":{}}</tool_call>', "", "", 2 * ["now"]),
        ("granite", {"tools": TOOLS}, '<|tool_call|>[{"name": "now", "arguments": {}}]', "", "", ["now"]),
        ("granite", {"tools": TOOLS}, '<tool_call>[\n    {"name": "now", "arguments": {}}\n]', "", "", ["now"]),
        ("xml", {"tools": TOOLS}, "So\n<function=now>\n</function>\n</tool_call>", "", "So", ["now"]),
        ("keys and values", {"tools": TOOLS}, "A <tool_call> now.", "", "A <tool_call> now.", []),
        ("hermes", {"tools": TOOLS}, "A <tool b\n", "", "A <tool b\n", []),
        ("hermes", {"tools": TOOLS}, "<think>A <tool_call> b</think>c", "A <tool_call> b", "c", []),
        ("hermes", {"tools": TOOLS}, f"<think>A</think>\nLook.\n{WRITTEN['hermes']}", "A", "Look.", ["weather", "now"]),
        ("hermes", {"tools": TOOLS, "tool_choice": "none"}, WRITTEN["hermes"], "", WRITTEN["hermes"], []),
        ("hermes", {"tools": TOOLS} | AS_JSON, '{"city": "<tool_call>"}', "", '{"city": "<tool_call>"}', []),
        ("hermes", {"tools": TOOLS} | AS_JSON, WRITTEN["hermes"], "", "", ["weather", "now"]),
        ("llama3", {"tools": TOOLS}, '{"name": "Ann"}', "", '{"name": "Ann"}', []),
        ("llama3", {"tools": TOOLS}, f"<|python_tag|>{WRITTEN['llama3']}", "", "", ["weather"]),
    ],
)
def test_thinking_content_and_calls_are_told_apart(
    template, options, text, reasoning, content, names, load, monkeypatch
):
    follow(monkeypatch, llm := load("{{ messages }}{{ '<think>\\n' }}" if template == "<think>\n" else template), text)
    result = llm.chat(ASK, temperature=1, **options)
    assert (result.text, result.reply.reasoning, result.reply.content) == (text, reasoning, content)
    assert [call.name for call in result.reply.tool_calls] == names


def test_a_call_once_begun_is_held_to_its_schema_and_one_that_is_cut_off_says_so(load, monkeypatch):
    follow(monkeypatch, llm := load("hermes"), 'So <tool_call>\n{"name": "weather", "arguments": {"town": 1}}')
    jsonschema.validate(json.loads(llm.chat(ASK, tools=TOOLS, temperature=1).reply.tool_calls[0].arguments), SCHEMA)
    assert llm.chat(ASK, tools=TOOLS, temperature=1, stop="city").finish_reason == "stop"


@given(
    pieces=st.lists(st.sampled_from(["<think>", "</think>", "<", " ", "\n", "a", *WRITTEN.values()]), max_size=6),
    form=st.sampled_from([HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS]),
    size=st.integers(1, 9),
)
def test_however_the_text_is_cut_the_reply_is_the_same(pieces, form, size):
    text, layout = "".join(pieces), Layout(form=form, names=("weather", "now"))
    whole, reader = ReplyReader(layout).push(text, last=True), ReplyReader(layout)
    cut = Reply.joined(
        [*(reader.push(text[i : i + size]) for i in range(0, len(text), size)), reader.push("", last=True)]
    )
    assert (cut.content, cut.reasoning, calls(cut)) == (whole.content, whole.reasoning, calls(whole))


HISTORY = [
    *ASK,
    {"role": "assistant", "tool_calls": 2 * [{"id": "call_1", "function": {"name": "now", "arguments": '{"a": 1}'}}]},
    *2 * [{"role": "tool", "tool_call_id": "call_1", "content": "noon"}],
]


def test_a_template_that_knows_no_tools_is_taught_them(load):
    prompt = load().apply_chat_template(HISTORY, tools=TOOLS)
    _, user, assistant, results, _ = prompt.split("<|turn|>")
    assert json.dumps(TOOLS[0]["function"]) in user
    assert assistant.count('<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>') == 2
    assert results == "user\n" + "\n".join(2 * ["<tool_response>\nnoon\n</tool_response>"]) + "<|stop|>"


def test_one_that_knows_them_gets_arguments_and_ids_as_it_wants_them(load):
    template = "{# [TOOL_CALLS] #}{{ [messages[1].tool_calls[0], messages[2].tool_call_id, tools, messages] | tojson }}"
    call, answered, tools, _ = json.loads(load(template).apply_chat_template(HISTORY, tools=TOOLS))
    assert (call["function"]["arguments"], call["id"], len(answered)) == ({"a": 1}, answered, 9)
    assert [tool["function"] for tool in tools] == [
        {"name": "weather", "description": "", "parameters": SCHEMA},
        {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}},
    ]


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


RARE = {"properties": {"a": {"type": "array", "uniqueItems": True}, "b": {"pattern": "^(?!a)"}}}


def chain(links):
    definitions = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {}}}


def _relative_definition(number):
    """The same reference leads to another definition from each one, 50 arrays further down."""
    schema = {"$ref": "a/s"} if number < 39 else {}
    for _ in range(50):
        schema = {"type": "array", "items": schema}
    return schema | {"$id": "/a" * number + "/s"}


RELATIVE = {"$ref": "/s", "$defs": {str(number): _relative_definition(number) for number in range(40)}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "yaml"}}, "use {'type': 'json_object'}"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": 3}}}, "give a JSON object"),
        ({"json_object": {"type": "thing"}}, r"cannot be enforced \(.*Invalid type: thing\); correct"),
        ({"json_object": RARE}, "uniqueItems"),
        ({"json_object": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_object": {"$ref": "elsewhere.json"}}, "does not fetch"),
        ({"json_object": {"const": float("nan")}}, "give a JSON object"),
        ({"json_object": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json_object": chain(3000) | {"minProperties": 0}}, "nests too deep"),
        ({"json_object": RELATIVE}, "nests too deep"),
        ({"json_object": {"type": "string", "allOf": [{"pattern": f"a{i}"} for i in range(100)]}}, "needs over 1.5 s"),
        (tool(parameters={"properties": {"a": {"pattern": r"\bv"}}}, strict=True), "the tool f cannot be enforced"),
        ({"grammar": "root ::= missing"}, "no rule missing"),
        ({"json_object": {"$defs": [1], "items": {"$ref": "#"}, "not": {}}}, "cannot be enforced"),
        ({"grammar": 'root ::= "a"', "continue_final_message": True}, "cannot be continued"),
        ({"grammar": 'root ::= "a"', "tools": TOOLS}, "give one of them"),
        ({"json_object": {"properties": dict.fromkeys(map(str, range(5001)), True)}}, "over 5000 properties"),
        (tool(parameters=RARE, strict=True), "uniqueItems"),
        (tool(parameters={"type": "array"}), "are no object"),
        (tool(name='a"b'), "whose name has letters"),
        ({"tools": 2 * TOOLS}, "the same name"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "wether"}}}, "did you mean 'weather'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "use 'auto'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_token(options, message, load):
    if "json_object" in options:
        options = {"response_format": {"type": "json_object", "schema": options["json_object"]}}
    with pytest.raises(OptionError, match=message):
        load().submit(ASK, **options)


def test_a_long_chain_of_definitions_compiles(load):
    assert load().generate("a", max_tokens=1, response_format={"type": "json_object", "schema": chain(199)}).token_ids


def test_a_rare_keyword_is_let_pass_in_a_tool_that_is_not_strict_and_a_bad_call_is_not(load):
    llm = load()
    assert llm.chat(ASK, max_tokens=1, **tool(parameters=RARE)).token_ids
    with pytest.raises(PromptError, match="a tool call is 3"):
        llm.chat([{"role": "assistant", "tool_calls": [3]}])


def test_a_pattern_that_cannot_be_enforced_costs_only_its_own_tool(load, monkeypatch):
    odd = tool(parameters={"properties": {"v": {"type": "string", "pattern": r"\bv\d+\b"}}})["tools"]
    follow(
        monkeypatch, llm := load("hermes"), '<tool_call>{"name": "weather", "arguments": {"city": "Llanfairpwllgwyngyll'
    )
    [call] = llm.chat(ASK, tools=TOOLS + odd, temperature=1, parallel_tool_calls=False).reply.tool_calls
    assert json.loads(call.arguments)["city"] == "Llanfairpwll"


@pytest.mark.parametrize(("count", "required"), [(501, False), (5000, False), (5000, True)])
def test_a_large_object_works_and_is_compiled_once(count, required, load, monkeypatch):
    trials, errors_of = [], compiler._errors_of
    monkeypatch.setattr(compiler, "_errors_of", lambda grammars: trials.append(1) or errors_of(grammars))
    names = [f"p{index}" for index in range(count)]
    schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}, "required": names * required}
    follow(monkeypatch, llm := load(), '{"p0": null, "p1": null')
    options = {"response_format": {"type": "json_object", "schema": schema}, "temperature": 1, "max_tokens": 24}
    assert all(result.text.startswith('{"p0": null, "p1"') for result in llm.generate_batch(3 * ["a"], **options))
    assert len(trials) == 1


EDIT = {
    "type": "object",
    "properties": {
        "file": {"type": "string"},
        "start": {"type": "integer"},
        "force": {"type": "boolean"},
        "mode": {"enum": ["1", "x"]},
        "lines": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
    },
    "required": ["file"],
}
EDITED = {"force": True, "lines": ["<b>"], "file": "12", "mode": "1", "start": 3, "note": ' a\n"b" </c>\n'}


@pytest.mark.parametrize("template", ["xml", "keys and values"])
def test_tagged_arguments_are_learnt_from_the_template_and_typed_by_the_schema(template, load, monkeypatch):
    tools = [{"name": "edit_all"}, {"name": "edit", "parameters": EDIT}]
    as_written = EDITED | {"lines": '["<b>"]'}
    functions = [{"name": "edit", "arguments": as_written}, {"name": "edit_all", "arguments": {}}]
    llm = load(template)
    turn = {"role": "assistant", "content": "So", "tool_calls": [{"function": each} for each in functions]}
    text = llm.tokenizer.apply_chat_template([turn]).partition("<|turn|>")[2].removesuffix("<|stop|>")
    follow(monkeypatch, llm, text)
    request = llm.submit(ASK, tools=tools, temperature=1)
    result = request.result()
    assert (result.text, result.finish_reason, result.reply.content) == (text, "tool_calls", "So")
    assert [(name, json.loads(text)) for name, text in calls(result.reply)] == [("edit", EDITED), ("edit_all", {})]
    assert Reply.joined(chunk.reply for chunk in request) == result.reply
    with pytest.raises(OptionError, match="the tool f is strict, and maxLength cannot be enforced"):
        llm.chat(ASK, **tool(parameters=SCHEMA, strict=True))


def test_allowed_tools_are_all_shown_and_only_some_may_be_called(load, monkeypatch):
    follow(monkeypatch, llm := load("hermes"), WRITTEN["hermes"])
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert {call.name for call in llm.chat(ASK, tools=TOOLS, tool_choice=choice, temperature=1).reply.tool_calls} == {
        "now"
    }
    assert "weather" in llm.apply_chat_template(ASK, tools=TOOLS, tool_choice=choice)


def test_a_pydantic_class_a_typed_function_and_a_reply_serve_as_they_are(load, monkeypatch):
    class Saved(pydantic.BaseModel):
        where: pathlib.Path
        sizes: dict[str, int] = {}

    def now(zone: str, offset: int = 0):
        """Tell the time."""

    follow(monkeypatch, llm := load("hermes"), text := '{"sizes": {"a": 1}, "where": "/tmp"}')
    assert llm.chat(ASK, response_format=Saved, temperature=1).text == text
    follow(monkeypatch, llm, '<think>Hm</think><tool_call>{"name": "now", "arguments": {"zone": "Z"}}\n</tool_call>')
    reply = llm.chat(ASK, tools=[now], temperature=1).reply
    prompt = llm.apply_chat_template([*ASK, reply, {"role": "tool", "content": "noon"}], tools=[now])
    for part in ("Tell the time.", '"offset"', '{"zone": "Z"}', '"reasoning_content": "Hm"'):
        assert part in prompt


def test_a_gbnf_grammar(load):
    grammar = 'root ::= word ("," word){2}\nword ::= "yes" | [0-9]'
    assert re.fullmatch(r"(yes|\d)(,(yes|\d)){2}", load().generate("a", grammar=grammar, temperature=2).text)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"additionalProperties": {"type": "string"}}, "1.10"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"v": {"type": "string"}}}}}, "1.10"),
        ({"properties": {"v": {"type": "string", "anyOf": [{"minLength": 1}]}}}, "1.10"),
        ({"properties": {"v": {"type": ["integer", "string"]}}}, "1.10"),
        ({"properties": {"v": {"type": ["number", "string"]}}}, 1.1),
        ({"type": "object"}, 1.1),
    ],
)
def test_a_tagged_argument_has_its_type_wherever_the_schema_states_it(schema, expected, load, monkeypatch):
    text = "<tool_call>\n<function=f>\n<parameter=v>\n1.10\n</parameter>\n</function>\n</tool_call>"
    follow(monkeypatch, llm := load("xml"), text)
    [call] = llm.chat(ASK, temperature=1, **tool(parameters=schema)).reply.tool_calls
    assert json.loads(call.arguments) == {"v": expected}


def test_a_loosened_schema_still_allows_what_it_did(load, monkeypatch):
    schema = {"patternProperties": {r"^\bv\d$": {}}, "additionalProperties": False}
    follow(monkeypatch, llm := load("hermes"), '<tool_call>{"name": "f", "arguments": {"v1": 2}}</tool_call>')
    assert calls(llm.chat(ASK, temperature=1, **tool(parameters=schema)).reply) == [("f", '{"v1": 2}')]


def test_a_new_schema_waits_only_so_long_for_its_trial_and_can_be_sent_again(load, monkeypatch):
    options = {"response_format": {"type": "json_object", "schema": {"const": "waited"}}}
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_trials", threading.Semaphore(0))
        patch.setattr(compiler, "_QUEUE_SECONDS", 0.01)
        with pytest.raises(Overloaded, match="try again"):
            load().submit("a", **options)
    assert json.loads(load().generate("a", **options).text) == "waited"


def test_a_choice_among_a_thousand_tools_does_not_exhaust_the_lexer(load, monkeypatch):
    follow(monkeypatch, llm := load("hermes"), '<tool_call>{"name": "tool_7", "arguments": {}}</tool_call>')
    tools = [{"name": f"tool_{number}", "defer_loading": number > 0} for number in range(1000)]
    assert calls(llm.chat(ASK, tools=tools, temperature=1).reply) == [("tool_7", "{}")]
