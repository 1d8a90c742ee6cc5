"""A draft changes how fast an answer comes, and nothing else."""

import shutil
from collections import Counter
from itertools import cycle, islice

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from runtime_core import LLM, DeviceError, ModelError, OptionError
from runtime_core.drafts.drafters import ModelDrafter
from runtime_core.engine.generation import Generation
from tests.support.families import GEMMA
from tests.support.reference import log_softmax, reference_logits
from tests.support.sweeps import sweep
from tests.support.tiny import VOCAB_SIZE, random_tokens, save_tiny

GREEDY = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
PROMPTS = [random_tokens(length) for length in (5, 40, 70)]


def edited(source, folder, edit):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def blur(tensors):
    name = "lm_head.weight" if "lm_head.weight" in tensors else "model.norm.weight"
    tensors[name] += np.random.default_rng(0).normal(0, 0.45 * tensors[name].std(), tensors[name].shape)


@pytest.fixture(scope="module")
def drafts(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    half_right, random = edited(tiny, folder / "half", blur), save_tiny(folder / "random", seed=1, vocab_size=400)
    return {"perfect": tiny, "half right": half_right, "random": random, "ngram": "ngram"}


def acceptance(results):
    return sum(each.timings["draft_n_accepted"] for each in results) / sum(each.timings["draft_n"] for each in results)


def tokens_of(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("perfect", 1, 1), ("half right", 0.1, 0.7), ("random", 0, 0.05), ("ngram", 0.01, 0.03)],  # n-grams: 3 of 180
)
def test_greedy_output_equals_plain_decoding(name, least, most, drafts, tiny, exact):
    with LLM(tiny, **exact) as plain, LLM(tiny, draft=drafts[name], **exact) as llm:
        expected = tokens_of(plain.generate_batch(PROMPTS, **GREEDY))
        for length in ({}, {"assistant_confidence_threshold": 0.05}, {"num_assistant_tokens": 4}):
            assert tokens_of(results := llm.generate_batch(PROMPTS, **GREEDY, **length)) == expected
        assert least <= acceptance(results) <= most
        assert results[2].timings["cache_n"] == 64
        assert llm.stats()["kv"]["used_blocks"] == 0


def test_a_perfect_draft_of_four_takes_a_step_for_five_tokens(tiny):
    with LLM(tiny, draft=tiny, device="numpy") as llm:
        timings = llm.generate(PROMPTS[0], **GREEDY, num_assistant_tokens=4).timings
        assert (llm.stats()["steps"]["count"], timings["draft_n"], timings["draft_n_accepted"]) == (13, 47, 47)
        assert llm.generate(PROMPTS[0], **GREEDY, num_assistant_tokens=0).timings["draft_n"] == 0


def test_a_draft_model_forgets_wrong_guesses_however_long_ago(tiny, tiny_reference, monkeypatch):
    """A stale row would only lower acceptance, so each guess is compared with transformers'."""
    guess, seen = ModelDrafter.guess, []

    def now_and_then(self, sequences):
        (sequence,) = sequences
        if len(sequence.tokens) % 4:
            return {}
        found = guess(self, sequences)[sequence]
        seen.append((sequence.tokens + sequence.draft, found))
        return {sequence: found}

    monkeypatch.setattr(ModelDrafter, "guess", now_and_then)
    with LLM(tiny, draft=tiny, device="numpy") as llm:
        llm.generate(PROMPTS[0], **GREEDY | {"temperature": 3}, seed=0, num_assistant_tokens=3)
    assert len(seen) > 20
    for tokens, found in seen:
        expected = log_softmax(reference_logits(tiny_reference, tokens))[-1]
        assert found == (expected.argmax(), pytest.approx(np.exp(expected.max()), abs=1e-4))


def look_up(tokens, count):
    """Prompt lookup by brute force: continue the latest earlier copy of the last 8, 4, 2 or 1 tokens."""
    for length in (8, 4, 2, 1):
        for end in reversed(range(length, len(tokens))):
            if tokens[end - length : end] == tokens[-length:]:
                return list(islice(cycle(tokens[end:]), count))
    return []


def test_ngram_guesses_and_keeps_as_many_tokens_as_a_plain_search_does(tiny):
    few_tokens = dict.fromkeys([7, 8, 9], 99)  # so that the answer often repeats itself
    with LLM(tiny, draft="ngram", device="numpy") as llm:
        results = llm.generate_batch(PROMPTS, **GREEDY, logit_bias=few_tokens, num_assistant_tokens=4)
    for prompt, result in zip(PROMPTS, results, strict=True):
        answer = result.token_ids
        made, drafted, accepted = 1, 0, 0
        while made < len(answer):
            guesses = look_up(prompt + answer[:made], min(4, len(answer) - made - 1))
            right = next((i for i, guess in enumerate(guesses) if guess != answer[made + i]), len(guesses))
            drafted += len(guesses)
            accepted += right
            made += right + 1
        assert (result.timings["draft_n"], result.timings["draft_n_accepted"]) == (drafted, accepted)
        assert 10 < accepted < drafted


def test_ngram_copies_what_followed_the_longest_match(tiny, probe):
    with LLM(tiny, draft="ngram", device="probe") as llm:
        llm.generate([5, 6, 7, 8, 9, 10, 4, 7, 11, 5, 6], logit_bias={7: 99}, max_tokens=5, num_assistant_tokens=3)
    assert probe.steps[1].tokens.tolist() == [7, 8, 9, 10]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 5, "seed": 3, "logprobs": 2},
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 0, "stop": ["e", "an"]},
        {"temperature": 0, "logit_bias": {1: 2.5}},
        {"temperature": 0, "max_tokens": 3},
    ],
    ids=str,
)
def test_a_run_of_accepted_tokens_obeys_every_option_and_the_context(options, tiny):
    with LLM(tiny, device="numpy", ctx_size=90) as plain, LLM(tiny, draft=tiny, device="numpy", ctx_size=90) as llm:
        for prompt in PROMPTS:
            expected, found = plain.generate(prompt, **options), llm.generate(prompt, num_assistant_tokens=7, **options)
            assert (found.token_ids, found.text) == (expected.token_ids, expected.text)
            assert found.finish_reason == expected.finish_reason
            if "logprobs" in options:
                logprobs = [[entry.logprob for entry in result.logprobs] for result in (found, expected)]
                np.testing.assert_allclose(*logprobs, atol=1e-4)


def _prefers_the_guess(sample):
    """A biased verifier: it draws again if it missed the likeliest token, which a perfect draft guesses."""
    return lambda self, logits: token if (token := sample(self, logits)) == logits.argmax() else sample(self, logits)


@pytest.mark.parametrize("biased", [False, True])
def test_sampled_tokens_have_the_targets_distribution(biased, tiny, tiny_reference, monkeypatch):
    def top_three(tokens):
        logprobs = log_softmax(reference_logits(tiny_reference, tokens))[-1]
        best = np.argsort(logprobs)[-3:]
        return dict(zip(best.tolist(), np.exp(logprobs[best]) / np.exp(logprobs[best]).sum(), strict=True))

    chances = {(): 1.0}
    for _ in range(3):
        chances = {(*run, token): p * q for run, p in chances.items() for token, q in top_three([5, *run]).items()}
    if biased:
        monkeypatch.setattr(Generation, "_sample", _prefers_the_guess(Generation._sample))
    with LLM(tiny, draft=tiny, device="numpy") as llm:
        options = {"top_k": 3, "max_tokens": 3, "ignore_eos": True, "num_assistant_tokens": 1}
        results = [request.result() for request in [llm.submit([5], seed=seed, **options) for seed in range(1500)]]
    counts = Counter(tuple(result.token_ids) for result in results)
    chi_squared = sum((counts[run] - 1500 * p) ** 2 / (1500 * p) for run, p in chances.items())
    assert (chi_squared > 54.1) == biased  # 26 degrees of freedom, at 0.1%
    assert sum(result.timings["draft_n"] for result in results) > 500


@pytest.mark.parametrize("kilobytes", sweep([1500, 20_000], usually=[1500]))
def test_windows_and_scarce_memory(kilobytes, tmp_path):
    target = save_tiny(
        tmp_path / "target",
        **GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "tie_word_embeddings": False},
    )
    draft, options = (
        edited(target, tmp_path / "draft", blur),
        {"device": "numpy", "ctx_size": 256, "max_step_tokens": 32},
    )
    with LLM(target, **options) as plain, LLM(target, draft=draft, kv_cache_bytes=512 * kilobytes, **options) as llm:
        results = llm.generate_batch(PROMPTS, **GREEDY | {"max_tokens": 150}, num_assistant_tokens=9)
        assert tokens_of(results) == tokens_of(plain.generate_batch(PROMPTS, **GREEDY | {"max_tokens": 150}))
        assert 0.02 < acceptance(results) < 0.9
        assert llm.stats()["pool"]["peak_bytes"] <= 512 * kilobytes


def test_a_draft_that_fails_is_left_out_with_a_warning(tiny, probe, caplog):
    def fail(step):
        raise DeviceError("it caught fire", remedy="let it cool")

    probe.before_run = fail
    with LLM(tiny, device="numpy") as plain, LLM(tiny, draft=tiny, device="numpy", draft_device="probe") as llm:
        assert llm.generate([5], **GREEDY, num_assistant_tokens=3).token_ids == plain.generate([5], **GREEDY).token_ids
    assert caplog.text.count("the draft failed (it caught fire)") == probe.closes == 1


def test_a_guess_that_spoils_the_targets_step_harms_nothing(drafts, tiny, backend, tmp_path):
    with LLM(tiny, device=backend) as plain:
        expected = plain.generate([5], **GREEDY).token_ids

    def poison_the_others(tensors):
        tensors["model.embed_tokens.weight"][sorted({*range(1, VOCAB_SIZE)} - {5, *expected})] = np.nan

    with LLM(edited(tiny, tmp_path / "poisoned", poison_the_others), draft=drafts["half right"], device=backend) as llm:
        assert llm.generate([5], **GREEDY, num_assistant_tokens=4).token_ids == expected


def test_cancelling_and_resetting_leave_nothing_behind(tiny, probe):
    with LLM(tiny, draft=tiny, device="probe", prefix_cache_tokens=0) as llm:
        held = []
        for _ in range(12):
            stream = llm.stream(random_tokens(100), ignore_eos=True, max_tokens=50, num_assistant_tokens=3)
            assert len(list(islice(stream, 10))) == 10
            stream.close()
            held.append(llm.stats()["pool"]["used_bytes"])
        assert len(set(held)) == 1
        running = llm.submit([5], **GREEDY, num_assistant_tokens=3)
        llm.reset(ctx_size=100, pool="buffer")
        assert running.result().token_ids == llm.generate([5], **GREEDY, num_assistant_tokens=0).token_ids
    assert (probe.closes, probe.pool.stats()["used_bytes"]) == (1, 0)


def test_what_cannot_work_is_refused(tiny, tiny_copy):
    path = tiny_copy / "tokenizer.json"
    path.write_text(path.read_text().replace('"!":', '"swap":').replace('"#":', '"!":').replace('"swap":', '"#":'))
    with pytest.raises(ModelError, match="another vocabulary: token 3 is '#', and not '!'"):
        LLM(tiny, draft=tiny_copy)
    with LLM(tiny, device="numpy") as llm, pytest.raises(OptionError, match="there is no draft"):
        llm.generate([5], num_assistant_tokens=3)
