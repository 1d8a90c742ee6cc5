"""Ollama's routes, through its own client. Where the answer's form matters, the model follows a script."""

# ruff: noqa: F811  (imported fixtures are parameters too)

import json
import math
import os
from datetime import datetime, timezone

import pytest
from numpy.testing import assert_allclose

from runtime_core import LLM, DeviceError
from runtime_core.server import responses
from runtime_core.server.routes.ollama_bodies import ModelRequest
from runtime_core.testing import write_tiny_model
from tests.server.test_agents import CALL, CITY, FIM, llm, prompts  # noqa: F401  (two are fixtures)
from tests.support.embedders import QUERY, TEXTS, WORDS, save_backbone, save_reranker
from tests.support.probe import Gate
from tests.support.scripts import follow
from tests.support.servers import in_a_thread, until, with_models
from tests.support.vision import asking, picture, save_seeing, saved

ollama = pytest.importorskip("ollama")

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
GREEDY = {"num_predict": 8, "temperature": 0}


@pytest.fixture(scope="module")
def server(llm):
    with in_a_thread(llm, defaults={"temperature": 1, "max_tokens": 200}) as running:
        yield running


@pytest.fixture
def client(server):
    with ollama.Client(server.url) as opened:
        yield opened


def refusal(call, *arguments, **keywords):
    with pytest.raises(ollama.ResponseError) as caught:
        list(call(*arguments, **keywords))
    assert isinstance(caught.value.error, str)
    return caught.value.status_code, caught.value.error


def test_answers_and_options_are_the_librarys_streamed_or_not(client, llm, server):
    same = {"temperature": 1.5, "seed": 3, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repeat_last_n": 4}
    options = same | {"num_predict": 12, "repeat_penalty": 1.7, "num_ctx": 64, "mirostat": 0, "num_gpu": -1}
    expected = llm.chat(HELLO, **same, max_tokens=12, repetition_penalty=1.7, logprobs=2)
    whole = client.chat("any", HELLO, options=options, logprobs=True, top_logprobs=2, keep_alive="5m")
    *pieces, last = client.chat("any", HELLO, options=options, stream=True)
    assert whole.message.content == "".join(piece.message.content for piece in pieces) == expected.reply.content
    assert not any(piece.done for piece in pieces)
    for end in (whole, last):
        assert (end.done, end.done_reason, end.eval_count) == (True, "length", 12)
        assert end.prompt_eval_count == expected.timings["prompt_n"] + expected.timings["cache_n"]
        assert end.total_duration > end.eval_duration > 0
    assert [row.logprob for row in whole.logprobs] == pytest.approx(
        [row.logprob for row in expected.logprobs], abs=1e-4
    )
    assert {len(row.top_logprobs) for row in whole.logprobs} == {2}
    assert client.generate("any", "Hello", options=options).response == expected.reply.content
    raw = llm.generate("Hello", max_tokens=8).text
    assert (
        "".join(each.response for each in client.generate("any", "Hello", raw=True, options=GREEDY, stream=True)) == raw
    )
    assert (
        client.generate("any", "Hello", raw=True, options=GREEDY | {"stop": [raw[3:5]]}).response
        == raw.split(raw[3:5])[0]
    )
    by_default = server.ask("/api/chat", {"messages": HELLO, "options": GREEDY})
    assert by_default.headers["Content-Type"] == "application/x-ndjson"


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_loop_with_thinking(streams, client, llm, prompts, monkeypatch):
    def ask(messages, **request):
        replies = client.chat("any", messages, tools=[WEATHER], think=True, stream=streams, **request)
        pieces = [each.message for each in (replies if streams else [replies])]
        texts = {name: "".join(piece.get(name) or "" for piece in pieces) for name in ("thinking", "content")}
        return {
            "role": "assistant",
            **texts,
            "tool_calls": [call for piece in pieces for call in piece.tool_calls or ()],
        }

    follow(monkeypatch, llm, lambda prompt: "Cold." if "minus" in prompt else CALL)
    said = ask(HELLO)
    assert (said["thinking"], said["content"]) == ("Hm.", "Looking.")
    assert [(call.function.name, call.function.arguments) for call in said["tool_calls"]] == [
        ("weather", {"city": "Oslo"})
    ]
    assert ask(HELLO, options={"num_predict": len(llm.tokenize(CALL[:-20]))})["tool_calls"] == []
    said["tool_calls"].insert(0, {"function": {"name": "time", "arguments": {}}})
    results = [{"role": "tool", "tool_name": "weather", "content": "minus 3"}, {"role": "tool", "content": "noon"}]
    assert ask([*HELLO, said, *results])["content"] == "Cold."
    for content, call_id in (("minus 3", "call00001"), ("noon", "call00000")):
        assert f'"tool_call_id": "{call_id}"' in prompts[-1].partition(content)[2].partition("}")[0]


def test_think_system_format_and_suffix_reach_the_model(client, llm, prompts, monkeypatch):
    submit, seen = llm.submit, []
    monkeypatch.setattr(
        llm, "submit", lambda prompt, **options: seen.append((prompt, options)) or submit(prompt, **options)
    )
    for think in (None, False, "high"):
        client.generate("any", "Hello", system="Be brief.", think=think, options=GREEDY)
    assert [options["chat_template_kwargs"] for _, options in seen] == [
        {},
        {"enable_thinking": False},
        {"enable_thinking": True, "reasoning_effort": "high"},
    ]
    assert seen[0][0] == [{"role": "system", "content": "Be brief."}, *HELLO]
    client.generate("any", "a =", suffix="b", options=GREEDY)
    assert [token for token in seen[-1][0] if token in map(llm.tokenizer.token_id, FIM)] == llm.tokenize(
        "".join(FIM[:3])
    )
    assert client.generate("any", "Hello", format="json", raw=True, options=GREEDY).response.lstrip().startswith("{")
    follow(monkeypatch, llm, '"y"')
    for raw in (False, True):
        assert json.loads(
            client.generate("any", "Hello", format={"enum": ["x", "y"]}, raw=raw, think=False).response
        ) in ("x", "y")


def test_what_cannot_be_honoured_is_refused_by_name(client):
    options = {
        "mirostat": 2,
        "num_gpu": 3,
        "num_ctx": 10**6,
        "tfs_z": 0.5,
        "num_keep": 9,
        "use_mmap": False,
        "top_p": 7,
    }
    fields = {"template": "x", "context": [1], "keep_alive": 0, "top_logprobs": 2, "width": 64}
    requests = [(name, {"options": {name: value}}) for name, value in options.items()]
    requests += [(name, {name: value}) for name, value in fields.items()]
    requests += [("keep_alive", {"keep_alive": "soon"}), ("system", {"system": "x", "raw": True})]
    for name, request in requests:
        status, message = refusal(client.generate, "any", "Hello", stream=True, **request)
        assert (status, name in message) == (400, True)
    for name, *arguments in (["pull", "a/b"], ["push", "a"], ["create", "a"], ["copy", "a", "b"], ["delete", "a"]):
        status, message = refusal(getattr(client, name), *arguments)
        assert (status, message.split()[0]) == (403, name)


def test_durations_are_read_as_go_writes_them():
    seconds = {"1h30m": 5400, "1.5s": 1.5, "250ms": 0.25, "0": 0, 7: 7, -1: math.inf, "-1m": math.inf, None: None}
    assert {given: ModelRequest(keep_alive=given).seconds_to_keep() for given in seconds} == seconds


def test_a_silent_stream_and_a_late_failure_are_lines_that_the_client_reads(tiny, probe, monkeypatch):
    def fail(step):
        gate(step)
        raise DeviceError("it caught fire", remedy="let it cool")

    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    with LLM(tiny, device="probe") as model, in_a_thread(model) as running, ollama.Client(running.url) as client:
        probe.before_run, gate = fail, Gate(step=1)
        stream = client.generate("any", "Hello", raw=True, stream=True)
        assert next(stream).response == ""
        gate.open.set()
        assert "it caught fire" in refusal(lambda: stream)[1]


def test_models_are_listed_without_loading_and_kept_for_as_long_as_asked(tiny, tiny_gguf, tmp_path):
    def running():
        return {
            each.model: (each.expires_at - datetime.now(timezone.utc)).total_seconds() for each in client.ps().models
        }

    sources = {"folder": tiny, "file": tiny_gguf, "gone": tmp_path / "gone.gguf"}
    with with_models(sources) as several, ollama.Client(several.url) as client:
        listed = client.list().models
        assert [(each.model, each.details.format) for each in listed] == [
            ("folder", "safetensors"),
            ("file", "gguf"),
            ("gone", ""),
        ]
        shown = client.show("file:latest")
        assert (shown.modelinfo["general.architecture"], shown.capabilities) == ("llama", ["completion", "tools"])
        assert client.show("gone").capabilities == []
        assert client.chat("file", keep_alive=0).done_reason == "unload"
        assert (running(), several.ask("/api/version").status) == ({}, 200)
        assert refusal(client.show, "x") == (404, "there is no model 'x'; use one of folder, file, gone")

        assert client.generate("file", keep_alive="1h").done_reason == "load"
        assert client.generate("folder", "Hello", raw=True, options=GREEDY).load_duration > 0
        assert 3500 < running()["file"] <= 3600 < 10**9 < running()["folder"]
        assert client.generate("file", keep_alive=0).done_reason == "unload"
        assert list(running()) == ["folder"]
        assert client.generate("folder", "Hello", raw=True, options=GREEDY, keep_alive=0).done
        until(lambda: not running())


def test_a_model_is_described_alike_before_and_after_its_load(tiny_gguf):
    options = {"ctx_size": 100, "chat_template": "{{ messages[0].content }}</think>"}
    with with_models({"a": tiny_gguf}, options) as several, ollama.Client(several.url) as client:
        before = client.show("a")
        assert (before.capabilities[-1], before.modelinfo["llama.context_length"]) == ("thinking", 100)
        assert not client.ps().models
        assert client.generate("a", "Hello", options=GREEDY | {"num_ctx": 100}).done
        assert client.show("a") == before
        assert "holds 100" in refusal(client.generate, "a", "Hello", options={"num_ctx": 10**6})[1]


def test_the_list_follows_a_file_that_is_replaced(tmp_path):
    path = write_tiny_model(tmp_path / "a.gguf", types=("Q8_0",))
    with with_models({"a": path}) as several, ollama.Client(several.url) as client:
        (first,) = client.list().models
        write_tiny_model(tmp_path / "new.gguf", types=("F16",)).replace(path)
        os.utime(path, (2e9, 2e9))
        (second,) = client.list().models
    assert [each.details.quantization_level for each in (first, second)] == ["Q8_0", "F16"]
    assert second.modified_at.timestamp() == 2e9
    assert first.digest != second.digest


def test_a_model_is_known_to_see_before_it_is_loaded(tmp_path):
    sources = {"a": save_seeing(tmp_path, "SmolVLM")}
    for mmproj, sees in ((None, True), (False, False)):
        with with_models(sources, {"mmproj": mmproj}) as several, ollama.Client(several.url) as client:
            assert ("vision" in client.show("a").capabilities, client.ps().models) == (sees, [])


def test_images(tmp_path):
    pictures = [picture(70, 50), picture(70, 50, 1)]
    with (
        LLM(save_seeing(tmp_path, "SmolVLM"), device="numpy") as model,
        in_a_thread(model, max_body_bytes=3000) as running,
    ):
        expected = model.chat([asking(*pictures, "Why?")], max_tokens=8, temperature=0).text
        images = [saved(each) for each in pictures]
        with ollama.Client(running.url) as client:
            message = {"role": "user", "content": "Why?", "images": images}
            assert client.chat("any", [message], options=GREEDY).message.content == expected
            assert client.generate("any", "Why?", images=images, options=GREEDY).response == expected
            assert "vision" in client.show("any").capabilities
            assert refusal(client.generate, "any", "a" * 3000, images=images)[0] == 413
        (file := tmp_path / "one.png").write_bytes(images[0])
        assert running.ask("/api/generate", {"prompt": "Why?", "images": [str(file)]}).status == 400


def test_an_embedder_a_reranker_and_a_chat_model_in_one_server(tiny, tmp_path):
    sources = {
        "embed": save_backbone(tmp_path / "e", "bert"),
        "rank": save_reranker(tmp_path / "r", "bert"),
        "chat": tiny,
    }
    too_long = " ".join(WORDS[:150])
    with with_models(sources, {"ctx_size": 256, "draft": "ngram"}) as several, ollama.Client(several.url) as client:
        assert client.generate("chat", "Hello", raw=True, options=GREEDY).eval_count
        assert (
            several.ask("/v1/rerank", {"model": "rank", "query": QUERY, "documents": TEXTS}).json()["model"] == "rank"
        )
        reply, model = client.embed("embed", [*TEXTS, too_long], dimensions=8), several.service.services["embed"].llm
        assert_allclose(reply.embeddings, model.embed([*TEXTS, too_long], dimensions=8, truncate=True), atol=1e-6)
        assert reply.prompt_eval_count == model.ctx_size + sum(len(model.tokenize(x, add_special=True)) for x in TEXTS)
        assert (len(client.embed("embed", QUERY).embeddings), client.embed("embed").embeddings) == (1, [])
        assert (
            refusal(client.embed, "embed", too_long, truncate=False)[0] == refusal(client.embed, "chat", "a")[0] == 400
        )
        assert client.embed("embed", QUERY, options={"num_ctx": 8192}).embeddings  # more than it was trained for
        unscaled = model.embed([QUERY], normalize=False)[0]
        assert abs(unscaled @ unscaled - 1) > 0.1
        assert_allclose(client.embeddings("embed", QUERY).embedding, unscaled, atol=1e-6)
        assert client.embeddings("embed").embedding == []
        assert "the context holds 128" in refusal(client.embeddings, "embed", too_long)[1]
        assert [client.show(name).capabilities for name in ("embed", "rank")] == [["embedding"], []]
        assert len(client.ps().models) == 3
