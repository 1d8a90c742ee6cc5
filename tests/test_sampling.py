import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from runtime_core import LLM, OptionError
from runtime_core.engine.sampling import Sampler, candidates, token_logprobs
from runtime_core.options.generation import Options
from tests.support.convert import write_gguf
from tests.support.reference import log_softmax, reference_logits
from tests.support.tiny import END, VOCAB_SIZE, edit_json, random_tokens

SIZE = 600


def logits_from(seed):
    return np.random.default_rng(seed).normal(0, 3, SIZE).astype(np.float32)


def sampler(prompt=(0,), **options):
    return Sampler(Options.settle(options, {}, SIZE), prompt, spell=lambda token: b"a\n" if token == 9 else b"a")


def transformers_probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or SIZE),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits[None], dtype=torch.float64))
    return scores.softmax(-1)[0].numpy()


@given(
    seed=st.integers(0, 999),
    temperature=st.floats(0.1, 3),
    top_k=st.integers(0, SIZE + 5),
    top_p=st.just(1.0) | st.floats(0, 0.99),
    min_p=st.just(0.0) | st.floats(0, 1),
)
def test_the_distribution_is_transformers(seed, **options):
    ids, weights = candidates(logits_from(seed), Options(**options))
    ours = np.zeros(SIZE)
    ours[slice(None) if ids is None else ids] = weights / weights.sum()
    np.testing.assert_allclose(ours, transformers_probabilities(logits_from(seed), **options), atol=1e-5)


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"temperature": 1.5, "top_k": 300, "top_p": 0.95}], ids=str)
def test_draws_follow_the_distribution(options):
    logits, draws, drawing = logits_from(0), 20_000, sampler(seed=0, **options)
    counts = np.bincount([drawing.sample(logits) for _ in range(draws)], minlength=SIZE)
    expected = draws * transformers_probabilities(logits, **options)
    assert not counts[expected == 0].any()
    common = expected >= 5
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 4 * math.sqrt(2 * common.sum())


@pytest.mark.parametrize("shift", [0, -20], ids=["positive logits", "negative logits"])
def test_the_repetition_penalty_is_transformers(shift):
    logits = logits_from(1) + shift
    tokens = np.argsort(-logits)[:3].tolist()
    drawing = sampler(list(tokens), repetition_penalty=1.3)
    for _ in range(30):
        penalised = transformers.RepetitionPenaltyLogitsProcessor(1.3)(
            torch.tensor([tokens]), torch.tensor(logits[None])
        )
        tokens.append(drawing.sample(logits))
        assert tokens[-1] == penalised.argmax()


def test_presence_and_frequency_penalties_follow_openais_formula():
    logits, counts = logits_from(2), np.zeros(SIZE)
    drawing = sampler([int(logits.argmax())], presence_penalty=0.7, frequency_penalty=0.4)  # the prompt does not count
    for _ in range(60):
        token = drawing.sample(logits)
        assert token == (logits - 0.4 * counts - 0.7 * (counts > 0)).argmax()
        counts[token] += 1
    assert counts.max() > 2


def test_logit_bias_forces_and_bans():
    best, second = np.argsort(-logits_from(3))[:2].tolist()
    assert sampler(logit_bias={17: 100}).sample(logits_from(3)) == 17
    assert sampler(logit_bias={best: -math.inf}).sample(logits_from(3)) == second


def test_log_probabilities_are_the_models_own():
    expected = torch.tensor(logits_from(4)).log_softmax(0)
    entry = token_logprobs(logits_from(4), 11, 3)
    assert entry.logprob == pytest.approx(expected[11].item(), abs=1e-5)
    assert list(entry.top) == expected.topk(3).indices.tolist()
    assert list(entry.top.values()) == pytest.approx(expected.topk(3).values.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-45},
        {"temperature": 1e30, "top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"temperature": 1e-9, "top_k": 10**12, "seed": -1},
        {"temperature": 1e-9, "seed": 2**64 - 1, "presence_penalty": 1e9, "repetition_penalty": 1e9},
        {"temperature": 1e-30, "logit_bias": {0: -1e300}},
    ],
    ids=str,
)
def test_extreme_settings_give_the_best_token(options):
    assert sampler(**options).sample(logits_from(5)) == logits_from(5).argmax()


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": value} for value in (-1, math.nan, math.inf, "hot", True)),
        *({"max_tokens": value} for value in (-1, 1.5, "3")),
        *({"logit_bias": value} for value in ({SIZE: 1}, {-1: 1}, {1: math.nan}, {1: math.inf}, [1], {"1": 1})),
        *({"stop": value} for value in ("", [""], [3], 3)),
        {"logit_bias": dict.fromkeys(range(SIZE), -math.inf)},
        {"top_k": -1},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"logprobs": SIZE + 1},
        {"seed": 2**64},
        {"ignore_eos": "no"},
    ],
    ids=lambda options: str(options)[:40],
)
def test_an_illegal_value_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        sampler(**options)


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(OptionError, match="unknown option 'temprature'; did you mean 'temperature'"):
        sampler(temprature=1)


def test_a_seed_repeats_whatever_else_runs(llm):
    options = {"max_tokens": 30, "temperature": 1, "ignore_eos": True}
    alone = llm.generate("The river", seed=7, **options).token_ids
    neighbours = [llm.submit("A map", **options) for _ in range(3)]
    assert llm.generate("The river", seed=7, **options).token_ids == alone
    assert llm.generate("The river", seed=8, **options).token_ids != alone
    assert len({tuple(request.result().token_ids) for request in neighbours}) == 3


@pytest.mark.parametrize("container", ["folder", "gguf"])
def test_an_option_left_out_takes_the_models_default(container, tiny, tiny_copy):
    def declare(writer):
        writer.add_float32("general.sampling.temp", 1.5)
        writer.add_int32("general.sampling.top_k", 9)

    edit_json(tiny_copy / "generation_config.json", do_sample=True, temperature=1.5, top_k=9)
    declaring = tiny_copy if container == "folder" else write_gguf(tiny, tiny_copy / "model.gguf", edit=declare)
    with LLM(tiny, device="numpy") as silent, LLM(declaring, device="numpy") as llm:

        def answer(model, **options):
            return model.generate([VOCAB_SIZE - 1], max_tokens=20, seed=1, **options).token_ids

        assert answer(llm, top_k=None) == answer(silent, temperature=1.5, top_k=9) != answer(silent)
        assert answer(llm, temperature=0) == answer(silent)


def drawn(logits, **options):
    chooser = sampler(seed=0, **options)
    return {chooser.sample(logits) for _ in range(400)}


@pytest.mark.parametrize("share", [0.2, 0.6])
def test_typical_sampling_keeps_transformers_tokens(share):
    kept = transformers.TypicalLogitsWarper(share)(None, torch.tensor(logits_from(1)[None]))[0].isfinite()
    assert drawn(logits_from(1), typical_p=share) == set(np.flatnonzero(kept))


def test_top_n_sigma_and_xtc():
    logits = np.log(np.float32([0.4, 0.25, 0.2, 0.09, 0.06]))  # their deviation is 0.69
    assert drawn(logits, top_n_sigma=0.8) == {0, 1}
    assert drawn(logits, xtc_probability=1, xtc_threshold=0.15) == {2, 3, 4}
    assert drawn(logits, xtc_probability=0.5, xtc_threshold=0.15) == {0, 1, 2, 3, 4}
    assert drawn(logits, xtc_probability=1, xtc_threshold=0.3) == {0, 1, 2, 3, 4}


def taken_off(prompt, answer=(), **options):
    penalties = sampler(prompt, **options)._penalties
    for token in answer:
        penalties.record(token)
    changes = 4 - penalties.applied_to(np.full(SIZE, 4, np.float32))
    return {int(token): float(changes[token]) for token in np.flatnonzero(changes)}


@pytest.mark.parametrize(
    ("last", "expected"), [(-1, {1: 2, 2: 2, 3: 4, 4: 3}), (4, {2: 2, 3: 4, 4: 3}), (2, {3: 3, 4: 3}), (0, {})]
)
def test_penalties_see_only_the_last_tokens(last, expected):
    assert taken_off([1, 2], [3, 3, 4], repetition_penalty=2, frequency_penalty=1, repeat_last_n=last) == expected


def test_dry_penalises_by_the_length_of_the_run_up_to_a_breaker():
    dry = {"dry_multiplier": 0.5, "dry_base": 2}
    assert taken_off([1, 2, 3, 4, 2, 3, 5, 3, 6, 1, 2, 3], **dry) == {4: 1, 5: 0.5}
    assert taken_off([1, 2, 3, 4, 2, 3, 5, 3, 6, 1, 2, 3], **dry, dry_penalty_last_n=9) == {5: 0.5}
    assert taken_off([1, 9, 2, 3, 4, 2, 3, 9, 1, 9, 2, 3], **dry) == {4: 0.5}


def test_no_end_token_comes_before_min_tokens(tiny):
    with LLM(tiny, device="numpy") as llm:
        assert llm.generate("a", logit_bias={END: 100}, min_tokens=3).token_ids.index(END) == 3


def test_a_stop_string_may_be_a_special_tokens_text(tiny):
    with LLM(tiny, device="numpy") as llm:
        result = llm.generate("a", logit_bias={2: 100}, stop="<|turn|>", max_tokens=5)
    assert (result.text, result.token_ids, result.stop_string) == ("", [2], "<|turn|>")


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("length", [1, 15, 40])
def test_the_prompts_logprobs_are_transformers(length, max_tokens, tiny, tiny_reference):
    prompt = random_tokens(length)
    with LLM(tiny, device="numpy", max_step_tokens=7) as llm:
        plain = llm.generate(prompt, max_tokens=max_tokens)  # which also fills the prefix cache
        result = llm.generate(prompt, max_tokens=max_tokens, prompt_logprobs=1)
    expected = log_softmax(reference_logits(tiny_reference, prompt))[:-1]
    first, *others = result.prompt_logprobs
    assert (first.token_id, math.isnan(first.logprob), result.token_ids) == (prompt[0], True, plain.token_ids)
    np.testing.assert_allclose([each.logprob for each in others], expected[range(length - 1), prompt[1:]], atol=1e-3)
    assert [list(each.top) for each in others] == expected.argmax(axis=1)[:, None].tolist()


def test_a_top_k_of_minus_one_in_the_models_files_keeps_all(tiny_copy):
    edit_json(tiny_copy / "generation_config.json", do_sample=True, top_k=-1)
    with LLM(tiny_copy, device="numpy") as llm:
        assert len(llm.generate("a", max_tokens=2, ignore_eos=True).token_ids) == 2
