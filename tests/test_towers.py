"""Each family that sees, against transformers with its own preprocessing."""

from functools import cache

import numpy as np
import pytest

from runtime_core import LLM
from tests.support.sweeps import sweep
from tests.support.vision import SEEING, Reference, asking, picture, save_seeing

CHAT = [
    asking("Compare ", picture(90, 41), " with", picture(20, 77, 1), picture(1, 1, 2), "and say why."),
    {"role": "assistant", "content": "They differ."},
    asking(picture(300, 9, 3), "And this?"),
]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda name: save_seeing(tmp_path_factory.mktemp("seeing"), name))


def assert_answers_as(reference, llm, messages=CHAT, atol=2e-3):
    result = llm.chat(messages, max_tokens=5, temperature=0, ignore_eos=True, logprobs=8)
    length, expected = reference.logprobs(messages, result.token_ids)
    assert result.timings["cache_n"] + result.timings["prompt_n"] == length
    for row, entry in zip(expected, result.logprobs, strict=True):
        np.testing.assert_allclose(list(entry.top.values()), row[list(entry.top)], atol=atol)


@pytest.mark.parametrize("name", SEEING)
def test_a_chat_with_pictures_gives_transformers_logits(name, seeing, exact):
    with LLM(seeing(name), mmproj=True, **exact) as llm:
        assert_answers_as(Reference(seeing(name), name), llm)


@pytest.mark.parametrize("name", sweep(SEEING, usually=["SmolVLM", "Gemma 3", "Qwen3.5", "Gemma 4 E2B"]))
def test_short_steps_a_split_and_a_cached_prefix_change_nothing(name, seeing, probe):
    """Steps end inside the pictures that allow it, and the second chat leaves the first inside its last picture."""
    reference = Reference(seeing(name), name)
    with LLM(seeing(name), device="probe=1,numpy", max_step_tokens=71 if "Gemma 4" in name else 37) as llm:
        assert_answers_as(reference, llm)
        assert_answers_as(reference, llm, [*CHAT[:2], asking(picture(300, 9, 4), "And this?")])
        assert_answers_as(reference, llm)
