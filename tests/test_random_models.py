"""The benchmarks' random weights make models that run like real ones."""

import dataclasses
import math
from collections import Counter

import numpy as np
import pytest

from benchmarks.accelerator.plan import Case
from benchmarks.accelerator.traffic import Traffic
from benchmarks.random_model import FILE_TYPES, file_bytes, tensor_types, write_random_model
from benchmarks.shapes import SHAPES, Shape
from runtime_core import LLM, inspect
from runtime_core.graph import ops
from runtime_core.reference.operations import OPERATIONS

DENSE = Shape(layers=2, width=256, heads=2, kv_heads=1, hidden_width=256, vocab_size=512)
SPARSE = dataclasses.replace(DENSE, experts=16, active_experts=2)
HYBRID = dataclasses.replace(DENSE, layers=4, head_size=256, delta_key_heads=1, delta_value_heads=2)


def test_the_shapes_have_their_models_parameters():
    billions = {name: sum(map(math.prod, shape.tensors().values())) / 1e9 for name, shape in SHAPES.items()}
    assert billions == pytest.approx({"1.7B": 1.72, "8B": 8.19, "30B-A3B": 30.53, "27B": 26.9}, abs=0.01)


def test_q4_k_m_has_q6_k_in_the_head_and_in_half_of_two_matrices():
    types = tensor_types(SHAPES["8B"], "Q4_K_M")
    assert Counter(name.split(".")[-2] for name in types if types[name] == "Q6_K") == {
        "output": 1,
        "attn_v": 18,
        "ffn_down": 18,
    }


@pytest.mark.parametrize(
    ("shape", "file_type"), [*((DENSE, name) for name in FILE_TYPES), (SPARSE, "Q4_K_M"), (HYBRID, "Q4_K_M")]
)
def test_a_model_loads_and_its_logits_are_modest(shape, file_type, tmp_path):
    path = write_random_model(tmp_path / "model.gguf", shape, file_type)
    assert inspect(path)["weight_bytes"] == file_bytes(shape, file_type)
    with LLM(path, device="numpy", ctx_size=64) as llm:
        logits = llm.logits(list(range(20)))
    assert 0.5 < logits.std() < 2
    if not file_type.startswith("Q4"):  # the draft's timing relies on it
        assert logits.argmax(axis=1).tolist() == list(range(1, 21))


def test_a_model_in_parts_is_the_same_model(tmp_path):
    logits = []
    for parts in (1, 3):
        with LLM(
            write_random_model(tmp_path / "model.gguf", DENSE, "Q8_0", parts=parts), device="numpy", ctx_size=8
        ) as llm:
            logits.append(llm.logits([1, 2, 3]))
    assert len(list(tmp_path.glob("model-*.gguf"))) >= 3
    assert np.array_equal(*logits)


def test_experts_are_chosen_evenly(tmp_path, monkeypatch):
    routings = []
    route = OPERATIONS[ops.SoftmaxRouter]
    monkeypatch.setitem(OPERATIONS, ops.SoftmaxRouter, lambda *given: routings.append(route(*given)) or routings[-1])
    with LLM(write_random_model(tmp_path / "model.gguf", SPARSE, "Q4_K_M"), device="numpy", ctx_size=512) as llm:
        llm.logits(list(range(512)))
    counts = np.count_nonzero(routings, axis=1)
    assert counts.shape == (2, 16)
    assert counts == pytest.approx(512 * 2 / 16, rel=0.5)


def test_a_token_reads_its_experts_and_its_kv_but_not_the_embedding(tmp_path):
    traffic = Traffic.of(str(write_random_model(tmp_path / "model.gguf", SPARSE, "F16")))
    embedding, idle_experts, kv_of_a_token = 512 * 256 * 2, 2 * 14 * 3 * 256 * 256 * 2, 2 * 2 * 128 * 2
    weights = file_bytes(SPARSE, "F16") - embedding - idle_experts
    assert traffic.bytes_for(Case("Decode", prompt=90, steps=20)) == weights + 100 * kv_of_a_token
