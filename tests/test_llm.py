"""The Python API: answers, their ends, streams and cancellation."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime_core import LLM, OptionError, OutOfMemory, PromptError
from tests.support.convert import write_gguf
from tests.support.probe import Gate
from tests.support.tiny import END, VOCAB_SIZE, edit_json, random_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def test_a_result(llm):
    result = llm.generate("The river", max_tokens=12, **GREEDY)
    assert (len(result.token_ids), result.finish_reason) == (12, "length")
    assert result.text == llm.tokenizer.decode(result.token_ids, skip_special=True)
    timings = result.timings
    assert (timings["prompt_n"], timings["predicted_n"]) == (len(llm.tokenize("The river")), 12)
    assert timings["prompt_per_second"] == pytest.approx(1000 * timings["prompt_n"] / timings["prompt_ms"])
    assert timings["predicted_per_second"] == pytest.approx(1000 * 11 / timings["predicted_ms"])


def test_every_way_of_asking_gives_one_answer(llm):
    options = {"max_tokens": 40, **GREEDY}
    ids = llm.tokenize("<|start|><|turn|>user\nHello<|stop|><|turn|>assistant\n")
    expected = llm.generate(ids, **options)

    async def collect():
        return [chunk async for chunk in llm.submit(HELLO, **options)]

    for result in (llm.chat(HELLO, **options), llm.submit(np.array(ids), **options).result()):
        assert (result.text, result.token_ids) == (expected.text, expected.token_ids)
    for chunks in (list(llm.stream(HELLO, **options)), list(llm.submit(ids, **options)), asyncio.run(collect())):
        assert "".join(chunk.text for chunk in chunks) == expected.text
        assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids
        assert [chunk.finish_reason for chunk in chunks] == [None] * 39 + ["length"]


def test_an_end_token_ends_the_answer_and_adds_no_text(llm):
    result = llm.generate("The river", max_tokens=9, logit_bias={END: 100})
    assert (result.text, result.token_ids, result.finish_reason) == ("", [END], "stop")
    assert llm.generate("The river", max_tokens=9, logit_bias={END: 100}, ignore_eos=True).token_ids == [END] * 9


@pytest.mark.parametrize("place", ["config.json", "generation_config.json", "eot", "eom"])
def test_every_declared_end_token_is_honoured(place, tiny_copy):
    if place.endswith(".json"):
        edit_json(tiny_copy / place, eos_token_id=[END, 77])
        model = tiny_copy
    else:
        key = f"tokenizer.ggml.{place}_token_id"
        model = write_gguf(tiny_copy, tiny_copy / "model.gguf", edit=lambda writer: writer.add_uint32(key, 77))
    with LLM(model, device="numpy") as llm:
        reasons = [llm.generate("a", max_tokens=3, logit_bias={token: 100}).finish_reason for token in (END, 77, 78)]
    assert reasons == ["stop", "stop", "length"]


def test_a_stop_string_cuts_the_text_before_it(llm):
    whole = llm.generate("The river", max_tokens=60, **GREEDY).text
    stop = whole[30:35]
    result = llm.generate("The river", max_tokens=60, stop=["never there", stop], **GREEDY)
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(chunk.text for chunk in llm.stream("The river", max_tokens=60, stop=stop, **GREEDY)) == result.text


@pytest.mark.parametrize(("prompt_length", "max_tokens", "made"), [(30, None, 10), (30, 99, 10), (40, 5, 0), (3, 0, 0)])
def test_a_full_context_ends_the_answer(prompt_length, max_tokens, made, llm):
    llm.reset(ctx_size=40)
    result = llm.generate(random_tokens(prompt_length), max_tokens=max_tokens, **GREEDY)
    assert (len(result.token_ids), result.finish_reason) == (made, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([5] * 1025, "1025 tokens, but the context holds 1024; shorten the prompt or raise ctx_size"),
        ("", "empty"),
        ([], "empty"),
        ([VOCAB_SIZE], "not a token id"),
        ([-1], "not a token id"),
        ([1.5], "not a token id"),
        (["a", "b"], "not a token id"),
        (b"bytes", "not a list of token ids"),
        (None, "not a list of token ids"),
        ("half \ud83d", "character 5 of the text is not valid Unicode"),
        ([{"role": "user"}], "message 0"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_before_anything_runs(prompt, message, tiny):
    with LLM(tiny, device="numpy") as llm:
        for ask in (llm.generate, llm.stream, llm.submit, lambda bad: llm.generate_batch(["fine", bad])):
            with pytest.raises(PromptError, match=message):
                ask(prompt)
        assert llm.stats()["steps"]["count"] == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ctx_size": 0}, OptionError, "ctx_size is 0"),
        ({"threads": -2}, OptionError, "threads is -2"),
        ({"device": 0}, OptionError, "device is 0"),
        ({"backend_options": "fast"}, OptionError, "backend_options"),
        ({"ctx_size": 500, "kv_cache_bytes": 100_000}, OptionError, "lower ctx_size or raise kv_cache_bytes"),
        ({"kv_cache_bytes": 10}, OutOfMemory, "raise kv_cache_bytes"),
        ({"draft": "ngram", "draft_strategy": "medusa"}, OptionError, "unknown draft_strategy"),
    ],
    ids=str,
)
def test_an_illegal_option_at_load(options, error, message, tiny):
    with pytest.raises(error, match=message):
        LLM(tiny, **{"device": "numpy", **options})


def test_requests_that_outgrow_kv_together_take_turns_within_the_budget(tiny, exact):
    prompts, budget = [random_tokens(50, seed) for seed in range(4)], 7 * 32 * 512
    with LLM(tiny, **exact) as roomy, LLM(tiny, kv_cache_bytes=budget, **exact) as tight:
        assert tight.ctx_size < 2 * 120
        weights = tight.stats()["pool"]["reserved_bytes"]
        alone = [roomy.generate(prompt, max_tokens=70, temperature=1, seed=1, ignore_eos=True) for prompt in prompts]
        together = tight.generate_batch(prompts, max_tokens=70, temperature=1, seed=1, ignore_eos=True)
        assert tight.stats()["pool"]["peak_bytes"] - weights <= budget
    assert [result.token_ids for result in together] == [result.token_ids for result in alone]


def test_threads_share_a_model(llm):
    prompts = [random_tokens(5 + 9 * seed, seed) for seed in range(8)]

    def answer(prompt):
        return llm.generate(prompt, max_tokens=25, **GREEDY).token_ids

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(answer, prompts)) == list(map(answer, prompts))


def test_cancelling_keeps_what_was_made_and_frees_the_blocks(tiny, probe):
    probe.before_run = gate = Gate(step=4)
    with LLM(tiny, device="probe", max_sequences=1) as llm:
        running, queued, neighbour = (llm.submit([5], max_tokens=30, **GREEDY) for _ in range(3))
        assert gate.reached.wait(30)
        with pytest.raises(TimeoutError):
            running.result(timeout=0.01)
        running.cancel()
        queued.cancel()
        gate.open.set()
        assert (running.result().finish_reason, running.result().token_ids) == (
            "cancelled",
            neighbour.result().token_ids[:4],
        )
        assert (queued.result().finish_reason, queued.result().token_ids) == ("cancelled", [])
        assert (llm.stats()["kv"]["used_blocks"], len(probe.steps)) == (0, 34)


def test_closing_a_stream_cancels(tiny, probe):
    probe.before_run = gate = Gate(step=3)
    with LLM(tiny, device="probe") as llm:
        chunks = llm.stream([5], **GREEDY)
        next(chunks)
        assert gate.reached.wait(30)
        chunks.close()
        gate.open.set()
        assert (llm.stats()["kv"]["used_blocks"], len(probe.steps)) == (0, 3)


def test_an_answer_goes_on_through_a_reset(tiny, probe):
    with LLM(tiny, device="probe") as llm, ThreadPoolExecutor(1) as thread:
        alone = llm.generate([5], max_tokens=200, **GREEDY).token_ids
        probe.before_run = gate = Gate(step=5)
        request = llm.submit([5], max_tokens=200, **GREEDY)
        assert gate.reached.wait(30)
        reset = thread.submit(llm.reset, ctx_size=500)
        while llm._worker._jobs.empty():
            pass
        gate.open.set()
        assert (request.result().token_ids, reset.result(), llm.ctx_size) == (alone, None, 500)
    assert max(len(step.tokens) for step in probe.steps) == 6


def test_stats_are_json_with_the_promised_counters(llm):
    llm.generate("a", max_tokens=2)
    stats = json.loads(json.dumps(llm.stats()))
    for counters in (stats, stats["devices"][llm.device]):
        assert set(counters["graph_cache"]) >= {
            "entries",
            "bytes",
            "hits",
            "misses",
            "rebinds",
            "compiles",
            "evictions",
        }
        assert (
            0 < counters["pool"]["used_bytes"] <= counters["pool"]["reserved_bytes"] <= counters["pool"]["peak_bytes"]
        )
        assert counters["kv"]["used_blocks"] == 0 < counters["kv"]["total_blocks"]


def test_a_paced_reader_gets_the_first_chunk_at_once_and_the_rest_with_the_end(tiny, probe):
    async def collect(request):
        sizes = []
        async for chunks in request.paced(1000):
            sizes.append(len(chunks))
            asyncio.get_running_loop().call_soon(gate.open.set)
        return sizes, await request

    probe.before_run = gate = Gate(step=2)
    with LLM(tiny, device="probe") as llm:
        request = llm.submit([5], max_tokens=9, **GREEDY)
        assert gate.reached.wait(30)
        assert asyncio.run(collect(request)) == ([1, 8], request.result())


def test_the_tokens_that_a_model_suppresses_are_never_chosen(tiny_copy, tmp_path):
    with LLM(tiny_copy, device="numpy") as llm:
        (best,) = llm.generate([5, 6], max_tokens=1).token_ids
    edit_json(tiny_copy / "generation_config.json", suppress_tokens=[best, VOCAB_SIZE])
    file = write_gguf(
        tiny_copy, tmp_path / "a.gguf", edit=lambda w: w.add_array("tokenizer.ggml.suppress_tokens", [best])
    )
    for model in (tiny_copy, file):
        with LLM(model, device="numpy") as llm:
            chosen = [
                llm.generate([5, 6], max_tokens=1, logit_bias=bias).token_ids[0] for bias in (None, {0: 1}, {best: 0})
            ]
        assert [token == best for token in chosen] == [False, False, True]
