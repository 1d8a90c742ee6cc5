"""llama-server's own routes, and the metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.tiny import END


@pytest.mark.parametrize(
    ("options", "stop_type", "truncated"),
    [
        ({"n_predict": 9}, "limit", False),
        ({"n_predict": 0}, "limit", False),
        ({"n_predict": -1, "prompt": 1020 * [5], "ignore_eos": True}, "limit", True),
        ({"stop": ["e"], "logit_bias": [[END, False]]}, "word", False),
        ({"logit_bias": [["<|stop|>", 100]]}, "eos", False),
    ],
)
def test_a_completion_says_why_it_ended_streamed_or_not(options, stop_type, truncated, server):
    body = {"prompt": "The", "return_tokens": True, "seed": -1, "top_k": -1, "temperature": 0, "n_probs": 2} | options
    whole, events = server.ask("/completion", body).json(), server.ask("/completion", body | {"stream": True}).events()
    assert "".join(event["content"] for event in events) == whole["content"]
    assert [token for event in events for token in event["tokens"]] == whole["tokens"]
    assert [row["id"] for row in whole["completion_probabilities"]] == whole["tokens"]
    assert [event["stop"] for event in events] == (len(events) - 1) * [False] + [True]
    for last in (whole, events[-1]):
        assert (last["stop_type"], last["truncated"]) == (stop_type, truncated)
        assert last["stopping_word"] == ("e" if stop_type == "word" else "")
        assert last["tokens_predicted"] == last["timings"]["predicted_n"] == len(whole["tokens"])


def test_a_completion_is_the_librarys_and_several_come_as_a_list(server, alone):
    body = {"prompt": ["The", [5, 6]], "n_predict": 20, "repeat_penalty": 1.5}
    expected = alone.generate_batch(body["prompt"], max_tokens=20, repetition_penalty=1.5)
    assert [reply["content"] for reply in server.ask("/completion", body).json()] == [each.text for each in expected]
    assert server.ask("/completions", {"prompt": "a", "json_schema": {"const": 7}}).json()["content"] == "7"


def test_a_chat_takes_a_bias_on_a_text_and_n_probs(server, alone):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "n_probs": 2}
    reply = server.ask("/v1/chat/completions", body | {"logit_bias": [["Hello, World!", 100]]}).json()
    (row,) = reply["choices"][0]["logprobs"]["content"]
    assert (row["id"] in alone.tokenize("Hello, World!"), len(row["top_logprobs"])) == (True, 2)


def test_a_prompt_may_mix_ids_and_texts(server, alone):
    reply = server.ask("/v1/completions", {"prompt": ["The", 70, " river"], "max_tokens": 9, "logprobs": False}).json()
    tokens = [*alone.tokenize("The", add_special=True), 70, *alone.tokenize(" river")]
    assert [choice["text"] for choice in reply["choices"]] == [alone.generate(tokens, max_tokens=9).text]


def test_text_goes_to_tokens_and_back(server, alone):
    text = "<|turn|>The é 😀"
    assert (tokens := server.ask("/tokenize", {"content": text}).json()["tokens"]) == alone.tokenize(text)
    assert server.ask("/detokenize", {"tokens": tokens}).json() == {"content": text}
    pieces = [
        each["piece"] for each in server.ask("/tokenize", {"content": text, "with_pieces": True}).json()["tokens"]
    ]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == text.encode()
    assert server.ask("/props").json()["default_generation_settings"]["n_ctx"] == alone.ctx_size


def test_metrics_count_what_happened(server):
    def scrape():
        families = text_string_to_metric_families(server.ask("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        assert {s.labels.pop("model") for s in samples if s.name.startswith("runtime_core_")} == {"tiny"}
        return {" ".join([s.name.removeprefix("runtime_core_"), *s.labels.values()]): s.value for s in samples}

    before, body = scrape(), {"prompt": list(range(3, 200)), "n_predict": 20, "num_assistant_tokens": 2}
    timings = server.ask("/completion", body | {"ignore_eos": True}).json()["timings"]
    after = scrape()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    for name in ("queue", "time_to_first_token", "time_per_token", "answer"):
        assert grown[f"{name}_seconds_count"] == 1
    assert (grown["tokens_total predicted"], grown["answers_total length"]) == (20, 1)
    assert (
        grown["draft_drafted_total"]
        == timings["draft_n"]
        > grown["draft_accepted_total"]
        == timings["draft_n_accepted"]
    )
    assert grown["graph_cache_hits_total numpy:CPU"] > 5
    assert after["kv_cached_blocks"] > after["kv_used_blocks"] == after["requests_waiting"] == 0
    assert after["pool_used_bytes numpy:CPU"] > 0
