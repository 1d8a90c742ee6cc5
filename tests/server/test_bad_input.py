"""Whatever comes, the reply is a 4xx in OpenAI's form, before any stream."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from runtime_core import LLM
from runtime_core.server.guard import _structure
from tests.support.servers import in_a_thread

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": True}
BAD_BODIES = [
    (b"", "not JSON"),
    (b"{", "not JSON"),
    (b"[]", "the body: Input should be"),
    (b'{"messages": [{"role": "user", "content": "\xff"}]}', "not JSON in UTF-8"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not JSON in UTF-8"),
    (json.dumps(CHAT).encode("utf-16"), "not JSON in UTF-8"),
    (b'{"temperature": NaN}', "not JSON"),
    (b'{"seed": ' + 5000 * b"9" + b"}", "not JSON"),
    (100_000 * b"[", "nested more than 64 deep"),
    (b"[" + 100_000 * b"[]," + b"0]", "more than 100000 lists and objects"),
    (b"{" + 300_000 * b'":":0,' + b'"":0}', "more than 300000 keys"),
    (json.dumps(CHAT).encode()[:-1] + b', "temperature": 1e999}', "temperature: Input should be a finite"),
]
BAD_FIELDS = [
    ({"messages": []}, "messages: List should have at least 1"),
    ({"messages": None}, "messages: Field required"),
    ({"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role: Input should be 'system'"),
    ({"messages": [{"role": "user"}]}, "give a role and text"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url: Field required"),
    ({"messages": [{"role": "user", "content": 10**6 * "a b "}]}, "has about"),
    ({"temperature": "1"}, "temperature: Input should be a valid number"),
    ({"temperature": -1}, "temperature is -1"),
    ({"top_p": 2}, "top_p is 2"),
    ({"max_tokens": -2}, "max_tokens: Input should be greater"),
    ({"max_tokens": True}, "max_tokens: Input should be a valid integer"),
    ({"n": 0}, "n: Input should be greater"),
    ({"presence_penalty": 3}, "presence_penalty: Input should be less"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"top_logprobs": 100, "logprobs": True, "n": 3}, "over 256 alternatives"),
    ({"logit_bias": {"99999": 1}}, "a token in logit_bias is 99999"),
    ({"logit_bias": [[[], 1]]}, "use token ids"),
    ({"logit_bias": dict.fromkeys(map(str, range(1000)), "")}, "logit_bias[0] is ''"),
    ({"max_tokens": 2.5}, "max_tokens: Input should be a valid integer"),
    ({"stop": 65 * ["a"]}, "stop: List should have at most 64"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}}, "cannot be enforced"),
    ({"tool_choice": "required"}, "there are no tools"),
    ({"tools": [{"type": "web_search"}]}, "give a function"),
    ({"num_assistant_tokens": 1, "assistant_confidence_threshold": 0.5}, "give one"),
    ({"chat_template_kwargs": {"messages": []}}, "argument of its own"),
    *(({name: 2}, f"{name} is not supported") for name in ("best_of", "mirostat", "bad_words", "echo")),
    ({"grammar": "root ::= ("}, "grammar is not GBNF"),
]


def assert_refused(reply, status, message):
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json")
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"), BAD_BODIES + [(CHAT | f, message) for f, message in BAD_FIELDS], ids=lambda x: str(x)[:20]
)
def test_a_bad_chat(body, message, server):
    assert_refused(server.ask("/v1/chat/completions", body), 400, message)


def test_bad_prompts_routes_and_methods(server):
    for prompt, message in (
        ([], "is empty"),
        ([-1], "not a token id"),
        (["a", [10**30]], "not a token id"),
        (3, "prompt"),
    ):
        for path in ("/v1/completions", "/completion"):
            assert_refused(server.ask(path, {"prompt": prompt, "stream": True}), 400, message)
    assert_refused(server.ask("/completion", {"prompt": 100 * ["a"], "n": 100}), 400, "ask for fewer")
    assert_refused(server.ask("/detokenize", {"tokens": [10**6]}), 400, "not a token id")
    assert_refused(server.ask("/tokenize", {"content": 2**21 * "a"}), 400, "send it in parts")
    assert_refused(server.ask("/v1/moderations", {}), 404, "Not Found")
    assert_refused(server.ask("/completion"), 405, "Method Not Allowed")


def test_what_changes_nothing_is_let_pass(server):
    idle = {"best_of": 1, "echo": False, "grammar": "", "user": "me", "made_up": 1, "n": None, "stop": [], "tools": []}
    idle |= {"max_tokens": 2.0, "response_format": {}}
    body = b"\xef\xbb\xbf" + json.dumps(CHAT | idle, indent=1).replace("\n", "\r\n").encode()
    assert server.ask("/v1/chat/completions", body, content_type="text/plain").events()[-1] == "[DONE]"


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_passes_the_limit(server):
    assert_refused(server.ask("/completion", b"", content_length=str(64 * 2**20)), 413, "more than 8388608 bytes")
    assert_refused(server.ask("/completion", iter(9 * [2**20 * b" "])), 413, "--max-body-bytes")
    assert_refused(server.ask("/completion", 2**26 * b" ", connection="close"), 413, "--max-body-bytes")  # as urllib


def test_head_is_answered_and_an_offer_of_http_2_is_passed_over(server):
    assert [server.ask(path, method="HEAD").status for path in ("/health", "/")] == [200, 200]
    assert server.ask("/v1/chat/completions", CHAT, connection="Upgrade", upgrade="h2c").status == 200


def test_half_a_surrogate_pair_in_an_earlier_call_stays_an_escape(server):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "\\ud800"}'}}]}
    assert "ud800" in server.ask("/apply-template", {"messages": [call]}).json()["prompt"]


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


TEXT = st.text('[]{}"\\a')


@given(st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)))
def test_brackets_in_strings_are_not_nesting(value):
    assert _structure(json.dumps(value).encode())[0] == depth(value)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v3/completions", "/completion", "/tokenize", "/detokenize"])
def test_generated_requests_never_fail_the_server(path, tiny):
    checks = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
    with LLM(tiny, device="numpy", ctx_size=48, threads=1) as llm, in_a_thread(llm, max_queue=0) as server:
        operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]

        @settings(max_examples=30, suppress_health_check=list(HealthCheck))
        @given(st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)))
        def check(case):
            case.call_and_validate(checks=checks)

        check()


def test_a_body_that_never_comes_is_given_up(alone, monkeypatch):
    monkeypatch.setattr("runtime_core.server.guard.BODY_SECONDS", 0.01)
    with in_a_thread(alone) as server:
        assert_refused(server.ask("/completion", b"{", content_length="9"), 408, "send it again")
