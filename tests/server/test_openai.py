"""The official client, against a real server process."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

from runtime_core import LLM
from tests.support.scripts import follow
from tests.support.servers import in_a_thread

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of all completions

ASK = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "any name", "messages": ASK, "max_tokens": 30, "extra_body": {"ignore_eos": True}}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    warm: bool


@pytest.mark.parametrize("prefix", ["/v1", "/v3", "/v3/v1", ""])
def test_a_chat_is_the_librarys_under_every_prefix(prefix, server, alone):
    client, expected = server.client(base_url=server.url + prefix), alone.chat(ASK, max_tokens=30, ignore_eos=True)
    reply = client.chat.completions.create(**CHAT)
    openai.types.chat.ChatCompletion.model_validate(reply.model_dump())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "length")
    prompt = len(alone.tokenize(alone.apply_chat_template(ASK)))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        prompt,
        30,
        prompt + 30,
    )
    assert (
        [model.id for model in client.models.list()] == [client.models.retrieve("a/b").id] == [reply.model] == ["tiny"]
    )


@pytest.mark.parametrize("stop", [None, "e", ["th", "zzz", ""]])
def test_a_stream_says_what_a_whole_reply_says(stop, client):
    options = CHAT | {"n": 3, "seed": 5, "temperature": 1.5, "stop": stop, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    chunks = list(client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.model_dump())
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == (len(own) - 1) * [None] + [choice.finish_reason]
        assert [each.delta.role for each in own] == ["assistant"] + (len(own) - 1) * [None]
        rows = [row.bytes for each in own if each.logprobs for row in each.logprobs.content]
        assert rows == [row.bytes for row in choice.logprobs.content]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert ("stop" in {choice.finish_reason for choice in whole.choices}) == bool(stop)
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)


def test_options_reach_the_sampler_and_parts_are_joined(client, alone):
    same = {"temperature": 0.9, "top_p": 0.8, "seed": 3, "presence_penalty": 0.5, "frequency_penalty": 1.5}
    more = {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.3, "ignore_eos": True}
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": "Be"}, {"role": "user", "content": parts}]
    reply = client.chat.completions.create(
        model="", messages=messages, max_completion_tokens=40, logit_bias={"70": 3}, extra_body=more, **same
    )
    expected = alone.chat(
        [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hel\nlo"}],
        max_tokens=40,
        logit_bias={70: 3},
        **same,
        **more,
    )
    assert reply.choices[0].message.content == expected.text


@pytest.mark.parametrize("draft", [{"num_assistant_tokens": 3}, {"assistant_confidence_threshold": 0.01}], ids=str)
def test_the_draft_fields_and_the_prefix_cache_change_neither_text_nor_usage(draft, client):
    options = {"model": "", "prompt": list(range(3, 240)), "max_tokens": 15}
    plain, drafted = (
        client.completions.create(**options, extra_body={"ignore_eos": True} | extra)
        for extra in ({"num_assistant_tokens": 0, "cache_prompt": False}, draft)
    )
    assert (plain.choices, plain.usage.total_tokens) == (drafted.choices, drafted.usage.total_tokens)
    assert (plain.timings["draft_n"], plain.usage.prompt_tokens_details.cached_tokens) == (0, 0)
    assert drafted.timings["draft_n"] > 0
    assert drafted.usage.prompt_tokens_details.cached_tokens == 224


def test_completions_take_several_prompts_and_give_transformers_logprobs(client, alone, tiny_reference):
    options = {"model": "", "prompt": ["The", [5, 6, 7]], "n": 2, "max_tokens": 6, "logprobs": 3}
    reply, expected = client.completions.create(**options), alone.generate_batch(["The", [5, 6, 7]], max_tokens=6)
    openai.types.Completion.model_validate(reply.model_dump())
    assert [choice.text for choice in reply.choices] == [result.text for result in expected for _ in range(2)]
    assert reply.usage.prompt_tokens == len(alone.tokenize("The", add_special=True)) + 3
    with torch.no_grad():
        rows = tiny_reference(torch.tensor([[5, 6, 7, *expected[1].token_ids[:-1]]])).logits[0, 2:].log_softmax(-1)
    found = reply.choices[3].logprobs
    assert found.token_logprobs == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
    assert list(found.top_logprobs[0].values()) == pytest.approx(rows[0].topk(3).values.tolist(), abs=1e-3)
    streamed = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    assert "".join(choice.text for choice in streamed if choice.index == 3) == reply.choices[3].text
    assert [at for choice in streamed if choice.index == 3 for at in choice.logprobs.text_offset] == found.text_offset


def test_the_client_parses_a_structured_answer_and_a_streamed_call(client):
    options = {"model": "", "messages": ASK, "temperature": 1, "seed": 0}
    assert client.chat.completions.parse(**options, response_format=Weather).choices[0].message.parsed.city
    tools = [openai.pydantic_function_tool(Weather)]
    with client.chat.completions.stream(**options, tools=tools, tool_choice="required") as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Weather)


def test_thinking_and_calls_have_fields_of_their_own_and_can_be_sent_back(tiny, monkeypatch):
    written = [
        f'<tool_call>\n{{"name": "Weather", "arguments": {{"city": "{city}", "warm": true}}}}\n</tool_call>'
        for city in ("Paris", "Rome")
    ]
    options = {"model": "", "temperature": 1, "tools": [openai.pydantic_function_tool(Weather)]}
    options["parallel_tool_calls"] = True
    with LLM(tiny, device="numpy") as llm, in_a_thread(llm) as server, server.client() as client:
        follow(monkeypatch, llm, "\n".join(["<think>Hm.</think>Look.", *written]))
        whole = client.chat.completions.create(messages=ASK, **options).choices[0]
        with client.chat.completions.stream(messages=ASK, **options) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in (whole, streamed):
            message = choice.message
            assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Hm.", "Look.")
            assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["Paris", "Rome"]
        raw = server.ask("/v1/chat/completions", {"messages": ASK, "temperature": 1, "reasoning_format": "none"})
        assert raw.json()["choices"][0]["message"]["content"].startswith("<think>Hm.</think>Look.")
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "sunny"}
        prompt = server.ask("/apply-template", {"messages": [*ASK, whole.message.model_dump(), result]}).json()[
            "prompt"
        ]
    assert "\n".join(written) in prompt
    assert "<tool_response>\nsunny" in prompt


def test_a_prompt_that_is_too_long_is_the_clients_own_error(client):
    with pytest.raises(openai.BadRequestError, match="has 1100 tokens, but the context holds 1024") as caught:
        client.completions.create(model="", prompt=1100 * [5], stream=True)
    assert caught.value.code == "context_length_exceeded"
