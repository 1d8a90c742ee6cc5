"""Checks of whole tiny models, through `LLM`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runtime_core.formats import open_checkpoint
from runtime_core.graph import WEIGHT_TYPES
from runtime_core.llm import LLM
from runtime_core.models import DecoderConfig, build_decoder
from runtime_core.testing.subject import Subject, expect, expect_close, tiny_model
from runtime_core.testing.support import Support, require_support
from runtime_core.testing.tiny import random_tokens


def model_checks() -> Iterator[tuple[str, Callable[[Subject], Support | None]]]:
    yield "model: a whole prompt", _prompt
    yield "model: a prompt in chunks", partial(_prompt, max_step_tokens=7)
    yield "model: a batch of unequal prompts", _batch
    yield "model: a prompt that shares a prefix", _prefix
    yield "model: sampling, which the device may do in part", _sampling
    yield "model: lookalikes side by side", _lookalikes
    for name, types in (("Q8_0", ["Q8_0"]), ("Q4_0", ["Q4_0"]), ("a type for each matrix", list(WEIGHT_TYPES))):
        yield f"model: {name}", partial(_quantised, types)


def _compare_logits(subject: Subject, llm: LLM, model: Path) -> None:
    with LLM(model, device="numpy", threads=1) as reference:
        expect_close(
            llm.logits(random_tokens(70)), reference.logits(random_tokens(70)), 4 * subject.tolerance, "logits"
        )


def _compare_answers(subject: Subject, llm: LLM, model: Path, prompts: list[list[int]]) -> None:
    """Each greedy token must be NumPy's best after the same tokens, or nearly tie with it."""
    results = llm.generate_batch(prompts, max_tokens=20, temperature=0, ignore_eos=True)
    with LLM(model, device="numpy", threads=1) as reference:
        for prompt, result in zip(prompts, results, strict=True):
            logits = reference.logits(prompt + result.token_ids[:-1], last=20)
            shortfall = (logits.max(axis=1) - logits[np.arange(20), result.token_ids]) / logits.std(axis=1)
            at = f"token {shortfall.argmax()} after a prompt of {len(prompt)}"
            expect(shortfall.max() <= 8 * subject.tolerance, f"{at} is not NumPy's best, nor near it")


def _prompt(subject: Subject, **settings: Any) -> None:
    """This check is never skipped: a backend that cannot run a plain model in F16 fails."""
    with tiny_model() as model, subject.load(model, **settings) as llm:
        _compare_logits(subject, llm, model)


def _batch(subject: Subject) -> None:
    with tiny_model() as model, subject.load(model, max_step_tokens=64) as llm:
        _compare_answers(subject, llm, model, [random_tokens(length) for length in (1, 31, 32, 33, 5, 150)])


def _prefix(subject: Subject) -> None:
    with tiny_model() as model, subject.load(model) as llm:
        for ending in (3, 9):
            _compare_answers(subject, llm, model, [random_tokens(270) + random_tokens(ending)])


def _sampling(subject: Subject) -> None:
    """Asking for log-probabilities makes the device give all of its logits, and the host do all of the work."""
    options: dict[str, Any] = {"max_tokens": 12, "temperature": 3, "top_k": 100, "seed": 0, "ignore_eos": True}
    with tiny_model(width=64) as model, subject.load(model, prefix_cache_tokens=0) as llm:
        answers = [llm.generate([5], logprobs=logprobs, **options).token_ids for logprobs in (None, 0)]
    expect(answers[0] == answers[1], "a seed gives other tokens among the device's candidates than among all logits")


def _lookalikes(subject: Subject) -> None:
    with (
        tiny_model() as first,
        tiny_model(seed=1) as other_weights,
        tiny_model(rope_base=100) as other_rope,
        subject.load(first) as kept,
    ):
        for model in (other_weights, other_rope):
            _compare_logits(subject, kept, first)
            with subject.load(model) as llm:
                _compare_logits(subject, llm, model)


def _quantised(types: list[str], subject: Subject) -> Support:
    with tiny_model(types=types) as model:
        checkpoint = open_checkpoint(model)
        support = require_support(subject, build_decoder(DecoderConfig.read(checkpoint), checkpoint))
        with subject.load(model) as llm:
            _compare_logits(subject, llm, model)
            _compare_answers(subject, llm, model, [random_tokens(9), random_tokens(40)])
    return support
