"""Against transformers, which knows nothing of our graph."""

import pytest

from runtime_core import LLM, DeviceError
from runtime_core.testing.subject import expect_close

pytest.importorskip("transformers")
from benchmarks.cuda import contenders, measure
from tests.support.convert import quantised, write_gguf
from tests.support.families import FAMILIES, NEWER_FAMILIES, ONLY_IN_FOLDERS
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import random_tokens, save_tiny

TOKENS = random_tokens(70)


@pytest.mark.parametrize("stored", ["folder", "Q4_0"])
def test_logits_through_cublas_and_through_replayed_graphs(stored, machine, tmp_path):
    model = save_tiny(tmp_path, head_dim=40, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    if stored != "folder":
        model = write_gguf(save_tiny(tmp_path), tmp_path / "model.gguf", encode=quantised(stored))
    expected = reference_logits(load_reference(model), TOKENS)
    for tokens in (128, 8, 1):
        with LLM(model, device="cuda", max_step_tokens=tokens) as llm:
            assert llm.logits(TOKENS) == pytest.approx(expected, abs=0.03)
    assert machine.calls["gemmEx"] == 15
    assert machine.calls["graphLaunch"] == 8 + 69


def test_the_benchmark_runs_through(machine, tiny, monkeypatch):
    """So that it works for the first user with a GPU. Its times mean nothing here."""
    monkeypatch.setattr(measure, "in_fresh_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(measure, "CASES", {"Decode": (40, 3, 1), "Two sequences": (4, 3, 2)})
    monkeypatch.setattr(measure, "PREFILL", 40)
    monkeypatch.setattr(contenders, "TORCH_DEVICE", "cpu")
    *_, prefill, share, divergence = measure.compare(str(tiny), rounds=2).splitlines()
    assert (prefill.count(" to "), share.count("%")) == (2, 3)
    assert [0 < float(value) < 1e-4 for value in divergence.split("|")[2:5]] == [True] * 3


@pytest.mark.parametrize(
    "name", ["Qwen2.5 with YaRN", "Qwen3", "Gemma 3 with its own scale", "Phi-3 with a window", *NEWER_FAMILIES]
)
def test_other_families(name, machine, tmp_path):
    model, tokens = save_tiny(tmp_path, **(FAMILIES | ONLY_IN_FOLDERS)[name]), random_tokens(120)
    expected = reference_logits(load_reference(model), tokens)
    gguf_file = write_gguf(model, tmp_path / "model.gguf") if name in FAMILIES else model
    for source, step_tokens in ((model, 48), (gguf_file, 8)):
        with LLM(source, device="cuda", ctx_size=256, max_step_tokens=step_tokens) as llm:
            expect_close(llm.logits(tokens), expected, 0.02, "logits")


def test_experts_are_refused_by_name_or_left_to_the_cpu(machine, tmp_path):
    """Every expert is active, so that rounding to 16 bits cannot change the choice."""
    model, tokens = save_tiny(tmp_path, model_type="mixtral", num_local_experts=2), random_tokens(30)
    with pytest.raises(DeviceError, match=r"\(SoftmaxRouter\); run the experts on the CPU with cpu_moe"):
        LLM(model, device="cuda")
    with LLM(model, device="cuda", cpu_moe=True, ctx_size=256, max_step_tokens=4) as llm:
        expect_close(llm.logits(tokens), reference_logits(load_reference(model), tokens), 0.02, "logits")
        assert llm.stats()["devices"]["cuda:0"]["graph_cache"]["hits"] > 0
