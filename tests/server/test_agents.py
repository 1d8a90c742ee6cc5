"""The routes that agents and editors use, through their own clients. The model follows a script."""

import json
import time

import anthropic
import openai
import pytest
from tokenizers import Tokenizer

from runtime_core import LLM
from runtime_core.server import responses, store
from tests.support.scripts import follow
from tests.support.servers import in_a_thread
from tests.support.tiny import VOCAB_SIZE, save_tiny

# The client deprecates completions, and cannot serialise the hosted tools that these tests invent.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")

TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}{# tool_calls </think> #}"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<think>Hm.</think>Looking.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("agents"), vocab_size=VOCAB_SIZE + 8)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(FIM)
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder, device="numpy", threads=1, chat_template=TEMPLATE) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(llm):
    with in_a_thread(llm, defaults={"temperature": 1}) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as opened:
        yield opened


@pytest.fixture
def prompts(llm, monkeypatch):
    """The text of each prompt that reaches the engine."""
    seen, check = [], llm._processor._check_prompt
    monkeypatch.setattr(
        llm._processor, "_check_prompt", lambda tokens: seen.append(llm.tokenizer.decode(tokens)) or check(tokens)
    )
    return seen


def in_order(prompt, *texts):
    places = [prompt.index(text) for text in texts]
    return places == sorted(places)


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_through_responses(streams, client, llm, prompts, monkeypatch, caplog):
    def ask(**request):
        request |= {
            "model": "any",
            "tools": [{"type": "function", "name": "weather", "parameters": CITY, "strict": True}],
        }
        request["tools"].append({"type": f"hosted_{streams}"})
        if not streams:
            return client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return stream.get_final_response()

    follow(monkeypatch, llm, CALL)
    first = ask(input="Rain?", instructions="Be brief.")
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Hm.", "Looking.", "completed")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    assert caplog.text.count("is left out") == 1

    follow(monkeypatch, llm, "Yes.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet"}
    second = ask(input=[result], previous_response_id=first.id, instructions="Be brief.")
    assert (second.output_text, second.usage.input_tokens_details.cached_tokens > 100) == ("Yes.", True)
    assert in_order(prompts[-1], "Be brief.", "Rain?", "Looking.", "Oslo", "Wet")
    earlier = [item.model_dump(exclude_none=True) for item in first.output]
    ask(input=[{"role": "user", "content": "Rain?"}, *earlier, result], instructions="Be brief.", store=False)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ask(input=[{"role": "user", "content": "Rain?"}, *references, result], instructions="Be brief.")
    assert prompts[-1] == prompts[-2] == prompts[-3]
    assert client.responses.retrieve(first.id).output_text == "Looking."


def test_tools_in_a_namespace_and_custom_ones_are_called_as_they_were_given(client, llm, prompts, monkeypatch):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
    members = [{"type": "function", "name": "weather", "parameters": CITY}]
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": members}]
    tools.append({"type": "custom", "name": "patch", "format": grammar})
    custom = '\n<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    follow(monkeypatch, llm, CALL.replace("weather", "sky.weather") + custom)
    events = list(client.responses.create(model="any", input="a", tools=tools, stream=True))
    *_, call, patch = (first := events[-1].response).output
    assert (call.namespace, call.name, patch.type, patch.input) == ("sky", "weather", "custom_tool_call", "a\nb")
    assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == ["a\nb"]
    results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "Done"} for each in (call, patch)]
    client.responses.create(model="any", input=results, tools=tools, previous_response_id=first.id, max_output_tokens=1)
    assert in_order(prompts[-1], "Above.", "[a-z]+", '"sky.weather", "arguments"', '{"input": "a\\nb"}', "Done")


def test_a_response_has_every_field_that_its_client_requires_and_says_when_it_is_cut(server, llm, monkeypatch):
    follow(monkeypatch, llm, '{"city": "Oslo"}')
    request = {"input": "a", "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}}
    whole, cut = (server.ask("/v1/responses", request | {"max_output_tokens": most}).json() for most in (99, 3))
    assert openai.types.responses.Response.model_validate(whole).output_text == '{"city": "Oslo"}'
    assert (cut["status"], cut["output"][0]["status"]) == ("incomplete", "incomplete")


def test_stored_responses_are_bounded(client, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 2500)
    first, *_, last = (client.responses.create(model="any", input="a", max_output_tokens=1) for _ in range(5))
    assert client.responses.retrieve(last.id).id == last.id
    with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
        client.responses.create(model="any", input="a", previous_response_id=first.id)


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_through_messages(streams, claude, llm, prompts, monkeypatch):
    tools = [{"name": "weather", "input_schema": CITY}, {"type": "web_search_20250305", "name": "web_search"}]
    messages = [{"role": "user", "content": "Rain?"}]

    def request():
        texts = (f"x-anthropic-billing-header: {len(messages)}", "Be brief.")
        system = [{"type": "text", "text": text} for text in texts]
        return {"model": "any", "system": system, "messages": messages, "tools": tools}

    def ask():
        if not streams:
            return claude.messages.create(max_tokens=200, **request())
        with claude.messages.stream(max_tokens=200, **request()) as stream:
            return stream.get_final_message()

    follow(monkeypatch, llm, CALL)
    first = ask()
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input, first.stop_reason) == (
        "Hm.",
        "Looking.",
        {"city": "Oslo"},
        "tool_use",
    )
    messages.append({"role": "assistant", "content": first.content})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Wet"}]}
    result["content"].append({"type": "tool_reference", "tool_name": "tides"})
    tools.insert(0, {"name": "tides", "description": "Ebb.", "input_schema": CITY, "defer_loading": True})
    messages.append({"role": "user", "content": [result, {"type": "text", "text": "So?"}]})
    follow(monkeypatch, llm, "Yes.")
    second = ask()
    assert (second.content[0].text, second.stop_reason) == ("Yes.", "end_turn")
    assert in_order(prompts[-1], "Be brief.", "Rain?", "Looking.", "Oslo", "Wet", "Ebb.", "So?")
    assert second.usage.cache_read_input_tokens > 100
    counted = claude.messages.count_tokens(**request()).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_messages_continues_a_last_assistant_turn_and_names_its_stop_sequence(claude, llm, prompts, monkeypatch):
    follow(monkeypatch, llm, " wet. And")
    messages = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "It is"}]
    answer = claude.messages.create(model="any", max_tokens=50, messages=messages, stop_sequences=["."])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (" wet", "stop_sequence", ".")
    assert prompts[-1].endswith("It is")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "of the type 'image'"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "top_p": 2}, "top_p is 2"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ("/v1/responses", {"input": "a", "bad_words": ["a"]}, "bad_words is not supported"),
        ("/v1/responses", {"input": "a", "include": ["message.output_text.logprobs"]}, "cannot be included"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "mcp_servers": [{}]}, "mcp_servers"),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "function_call": {}}]}, "function_call"),
        ("/v1/responses", {"input": [{"role": "wizard", "content": "a"}]}, "role: Input should be"),
        ("/v1/responses", {"input": "a", "background": True}, "background"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1, "stream": True}, "cannot be streamed"),
    ],
)
def test_what_cannot_be_honoured_is_refused(path, body, message, server):
    reply = server.ask(path, body)
    assert (reply.status, reply.json()["type"], message in reply.json()["error"]["message"]) == (400, "error", True)


def test_echo_gives_the_prompts_logprobs_as_an_evaluation_harness_reads_them(client, llm):
    tokens = llm.tokenize("The river")
    [choice] = client.completions.create(model="any", prompt=[tokens], echo=True, logprobs=1, max_tokens=1).choices
    expected = [entry.logprob for entry in llm.generate(tokens, prompt_logprobs=0, max_tokens=0).prompt_logprobs]
    assert choice.text.startswith("The river")
    assert choice.logprobs.token_logprobs[:-1] == [None, *map(pytest.approx, expected[1:])]


def test_filling_in_the_middle(server, client, llm, prompts, monkeypatch):
    follow(monkeypatch, llm, "x<|file_sep|>y")
    body = {"input_prefix": "a", "prompt": "b", "input_suffix": "c", "input_extra": [{"filename": "f", "text": "t"}]}
    assert server.ask("/infill", body).json()["content"] == "x"
    assert client.completions.create(model="any", prompt="ab", suffix="c").choices[0].text == "x"
    filled = "<|fim_prefix|>ab<|fim_suffix|>c<|fim_middle|>"
    assert prompts == [f"<|file_sep|>f\nt<|file_sep|>current\n{filled}", filled]


def test_a_long_prefill_sends_keep_alives_which_clients_pass_over(tiny, probe, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    probe.before_run = lambda step: time.sleep(0.1)
    request = {"model": "any", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    with LLM(tiny, device="probe") as slow, in_a_thread(slow) as server, server.client() as client:
        assert server.ask("/v1/chat/completions", request | {"stream": True}).text.startswith(": keep-alive\n\n")
        assert [*client.chat.completions.create(**request, stream=True)][-1].choices[0].finish_reason
        with (
            anthropic.Anthropic(base_url=server.url, api_key="unused") as claude,
            claude.messages.stream(**request) as stream,
        ):
            assert stream.get_final_message().usage.output_tokens == 1
        assert "no tokens for filling" in server.ask("/infill", {"input_prefix": "", "input_suffix": ""}).text
