"""What a model that sees asks of the plugin: inputs in every step, and a tower's steps of many sizes."""

import numpy as np
import pytest

from runtime_core import LLM
from tests.support.sweeps import sweep

pytest.importorskip("transformers")
from tests.support.vision import SEEING, Reference, asking, picture, save_seeing


@pytest.mark.parametrize("name", sweep(SEEING, usually=["Qwen3.5"]))
def test_answers_match_transformers(name, machine, tmp_path):
    folder, chat = save_seeing(tmp_path, name), [asking("What is ", picture(70, 50), "?")]
    with LLM(folder, device="cuda", ctx_size=256) as llm:
        result = llm.chat(chat, max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
        assert list(llm.stats()["images"]["devices"]) == ["cuda:0"]
    _, expected = Reference(folder, name).logprobs(chat, result.token_ids)
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected.max(axis=1), abs=0.03)
    assert machine.calls["graphLaunch"]


def test_a_step_of_text_has_no_more_kernels_or_copies_in_a_model_that_sees(machine, tmp_path):
    folder, work = save_seeing(tmp_path, "Qwen3.5"), []
    for images in (True, False):
        with LLM(folder, device="cuda", ctx_size=64, **{} if images else {"mmproj": False}) as llm:
            assert ("images" in llm.stats()) == images
            machine.kernels.clear()
            machine.calls.clear()
            llm.logits([5])
            work.append((machine.kernels.copy(), machine.calls["memcpyAsync"]))
    assert work[0] == work[1]


@pytest.mark.parametrize("count", sweep([12, 500], usually=[12]))
def test_pictures_of_many_sizes_leave_few_graphs(count, machine, tmp_path):
    """Only powers of two are captured: from 16 to 128 rows of the tower, and from 4 to 64 of its projector."""
    sizes = np.random.default_rng(0).integers(1, 90, (count, 2)).tolist()
    with LLM(save_seeing(tmp_path, "Qwen3.5"), device="cuda", ctx_size=128) as llm:
        for seed, size in enumerate(sizes):
            llm.chat([asking(picture(*size, seed))], max_tokens=1)
        stats = llm.stats()
    tower = stats["images"]["devices"]["cuda:0"]["graph_cache"]
    assert stats["images"]["encoded"] == count
    assert 0 < tower["entries"] <= 9
    assert tower["evictions"] == stats["graph_cache"]["evictions"] == 0
