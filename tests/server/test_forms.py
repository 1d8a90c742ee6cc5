"""Each family's form of thinking and calls, through every chat route and its client. The model follows a script."""

import json

import anthropic
import jsonschema
import pytest

from runtime_core import LLM
from tests.support import forms
from tests.support.forms import CALL, CALL_END, CALLS, CALLS_END, SEP, real_template
from tests.support.scripts import follow
from tests.support.servers import in_a_thread

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
OSLO = '{"city": "Oslo"}'
_NEXT = "<|end|><|start|>assistant"
_ANALYSIS = f"<|channel|>analysis<|message|>Hm.{_NEXT}"
_PREAMBLE = f"<|channel|>commentary<|message|>Looking.{_NEXT}"
# What a model writes before a call's result, and after it.
HARMONY = (
    f"{_ANALYSIS}{_PREAMBLE}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}<|call|>",
    f"{_ANALYSIS}<|channel|>final<|message|>Wet.<|return|>Never",
)
_THOUGHT = "<|channel>thought\nHm.\n<channel|>"
GEMMA = (f'{_THOUGHT}Looking.<|tool_call>call:weather{{city:<|"|>Oslo<|"|>}}<tool_call|>', f"{_THOUGHT}Wet.")
_V3_CALL = f"{CALLS}{CALL}function{SEP}weather\n```json\n{OSLO}\n```{CALL_END}{CALLS_END}"
_V31_CALL = f"{CALLS}{CALL}weather{SEP}{OSLO}{CALL_END}{CALLS_END}"
_GLM_CALL = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
_XML_CALL = "\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
_HERMES_CALL = f'\n<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'


def _after_thinking(call):
    return f"<think>Hm.</think>Looking.{call}", "<think>Hm.</think>Wet."


def _real(name, script):
    case = real_template(name)
    return pytest.param((*case.values, script), marks=case.marks, id=name)


FORMS = [
    pytest.param((forms.HARMONY, HARMONY), id="harmony"),
    pytest.param((forms.GEMMA, GEMMA), id="gemma"),
    pytest.param((forms.DEEPSEEK_V3, _after_thinking(_V3_CALL)), id="deepseek-v3"),
    pytest.param((forms.DEEPSEEK_V31, _after_thinking(_V31_CALL)), id="deepseek-v3.1"),
    _real("openai-gpt-oss-120b", HARMONY),
    _real("google-gemma-4-31B-it", GEMMA),
    _real("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", _after_thinking(_V3_CALL)),  # V3's, given V3's tokens
    _real("deepseek-ai-DeepSeek-V3.1", _after_thinking(_V31_CALL)),
    _real("GLM-4.7-Flash", _after_thinking(_GLM_CALL)),
    _real("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", _after_thinking(_XML_CALL)),
    _real("ibm-granite-granite-4.0", _after_thinking(_HERMES_CALL)),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return forms.save_with_their_tokens(tmp_path_factory.mktemp("forms"))


@pytest.fixture(scope="module", params=FORMS)
def served(request, model):
    template, script = request.param
    with (
        LLM(model, device="numpy", threads=1, chat_template=template) as llm,
        in_a_thread(llm, defaults={"temperature": 1}) as server,
    ):
        yield llm, server, script


def chat_completions(server, stream):
    function = {"name": "weather", "parameters": CITY, "strict": False}
    request = {"model": "", "tools": [{"type": "function", "function": function}], "reasoning_effort": "high"}
    messages = [{"role": "user", "content": "Weather?"}]
    with server.client() as client:
        for _ in range(2):
            if stream:
                with client.chat.completions.stream(messages=messages, **request) as events:
                    [choice] = events.until_done().current_completion_snapshot.choices
            else:
                [choice] = client.chat.completions.create(messages=messages, **request).choices
            message, calls = choice.message, choice.message.tool_calls or []
            assert choice.finish_reason == ("tool_calls" if calls else "stop")
            yield message.reasoning_content, message.content
            for call in calls:
                yield call.function.name, json.loads(call.function.arguments)
                result = {"role": "tool", "tool_call_id": call.id, "content": "Drizzle"}
                messages += [message.model_dump(exclude_none=True), result]


def responses(server, stream):
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    request = {"model": "", "tools": tools, "reasoning": {"effort": "high"}}
    items = [{"role": "user", "content": "Weather?"}]
    with server.client() as client:
        for _ in range(2):
            if stream:
                with client.responses.stream(input=items, **request) as events:
                    response = events.get_final_response()
            else:
                response = client.responses.create(input=items, **request)
            thought, text, *calls = response.output
            yield thought.content[0].text, text.content[0].text
            for call in calls:
                yield call.name, json.loads(call.arguments)
                items += [
                    *response.output,
                    {"type": "function_call_output", "call_id": call.call_id, "output": "Drizzle"},
                ]


def messages(server, stream):
    tools = [{"name": "weather", "input_schema": CITY}]
    request = {"model": "", "max_tokens": 500, "tools": tools, "thinking": {"type": "adaptive"}}
    turns = [{"role": "user", "content": "Weather?"}]
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        for _ in range(2):
            if stream:
                with client.messages.stream(messages=turns, **request) as events:
                    message = events.get_final_message()
            else:
                message = client.messages.create(messages=turns, **request)
            thought, text, *calls = message.content
            assert message.stop_reason == ("tool_use" if calls else "end_turn")
            yield thought.thinking, text.text
            for call in calls:
                yield call.name, call.input
                result = {"type": "tool_result", "tool_use_id": call.id, "content": "Drizzle"}
                turns += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [chat_completions, responses, messages])
def test_a_call_its_result_and_the_answer(route, stream, served, monkeypatch):
    llm, server, (first, second) = served
    prompts = []

    def script(prompt):
        prompts.append(prompt)
        text = second if "Drizzle" in prompt else first
        return text.removeprefix("<think>") if prompt.rstrip().endswith("<think>") else text

    follow(monkeypatch, llm, script)
    assert list(route(server, stream)) == [("Hm.", "Looking."), ("weather", {"city": "Oslo"}), ("Hm.", "Wet.")]
    history = prompts[1].partition("Weather?")[2]
    assert history.index("Looking.") < history.index("Oslo") < history.index("Drizzle")
    if first == HARMONY[0] or first == GEMMA[0]:
        assert history.index("Hm.") < history.index("Looking.")
    elif CALLS in first:
        assert first[first.index(CALLS) :] in history


@pytest.mark.parametrize("served", FORMS[:4], indirect=True)
def test_a_required_call_and_a_schema_hold_whatever_the_model(served):
    llm = served[0]
    no_prose = {llm.tokenize(text)[0]: 3 for text in ("<|end|>", '<|"|>')}
    options = {"temperature": 1, "logit_bias": no_prose, "chat_template_kwargs": {"enable_thinking": False}}
    ask, tools = [{"role": "user", "content": "Weather?"}], [{"name": "weather", "parameters": CITY}]
    for seed in range(3):
        result = llm.chat(ask, tools=tools, tool_choice="required", parallel_tool_calls=False, seed=seed, **options)
        assert result.finish_reason == "tool_calls"
        jsonschema.validate(json.loads(result.reply.tool_calls[0].arguments), CITY)
        result = llm.chat(ask, response_format={"type": "json_object", "schema": CITY}, seed=seed, **options)
        jsonschema.validate(json.loads(result.reply.content), CITY)
