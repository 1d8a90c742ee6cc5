"""Sizes and fusions that the conformance suite does not reach, against the NumPy backend."""

from dataclasses import replace

import numpy as np
import pytest

from runtime_core import LLM
from runtime_core.errors import UnsupportedError
from runtime_core.graph import WEIGHT_TYPES, Weight, ops
from runtime_core.testing import Subject, write_tiny_model
from runtime_core.testing.experts import EXPERT_OPERATIONS, experts
from runtime_core.testing.recurrent import RECURRENT_OPERATIONS
from runtime_core.testing.subject import expect_close
from runtime_core.testing.tiny import random_tokens, random_weight
from tests.support.shapes import SHAPES, attention, compare, embed, linear


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape(name, machine):
    """On many processors a context is split far, and on one a warp takes several turns at a row."""
    machine.cards[0].processors = 1 if "gate" in name else 132
    machine.cards[0].capability = (9, 0) if "BF16" in name else (7, 5)  # which computes BF16 weights in float16
    SHAPES[name](Subject("cuda", tolerance=0.01 if "BF16" in name else 0.003))


@pytest.mark.parametrize(
    ("head_size", "settings"), [(32, {}), (40, {"window": 33}), (96, {"causal": False}), (256, {"window": 1})]
)
def test_wide_attention_beside_a_short_sequence(head_size, settings, machine):
    machine.cards[0].processors = 2
    compare(Subject("cuda", tolerance=0.01), attention(head_size, 3, 1, **settings), steps=[[1, 50], [23, 1, 45]])
    assert sum(count for name, count in machine.kernels.items() if name.startswith("attend_wide")) == 2


def test_long_contexts_are_split_beside_short_ones(machine):
    machine.cards[0].processors = 16
    steps = [[700], [1, 400], [1, 1, 1, 1], [1, 2, 1, 1]]
    compare(Subject("cuda", tolerance=0.003), attention(32, 1, 1), steps=steps, context=1024)


def test_attention_in_a_batch_of_more_sequences_than_a_warp_has_lanes(machine, narrow):
    machine.cards[0].processors = 132
    prompts = [random_tokens(200 if seed in (3, 35, 38) else 1 + seed % 3, seed) for seed in range(40)]
    with LLM(narrow, device="cuda", max_step_tokens=1024) as llm, LLM(narrow, device="numpy") as reference:
        results = llm.generate_batch(prompts, max_tokens=2, logprobs=0, ignore_eos=True)
        for prompt, result in zip(prompts, results, strict=True):
            [row] = reference.logits(prompt + result.token_ids[:1], last=1)
            assert result.logprobs[1].logprob == pytest.approx(row.max() - np.logaddexp.reduce(row), abs=0.02)


@pytest.mark.parametrize("types", [("Q4_0",) * 3, ("BF16", "F16", "Q8_0")], ids=str)
def test_experts_with_more_rows_than_a_group(types, machine):
    node = experts(types, count=3, active=2, width=64, hidden_width=32)
    compare(Subject("cuda", tolerance=0.02 if "BF16" in types else 0.004), node, steps=[[13], [120, 3], [5]])
    assert machine.kernels["project_wide"]


@pytest.mark.parametrize("up_type", ["MXFP4", "Q4_0"])
def test_clamped_experts_whose_gate_and_up_are_unpacked_alike_or_not(up_type, machine):
    node = EXPERT_OPERATIONS["ClampedExperts in MXFP4"]()
    up = tuple(random_weight(each.name, *each.shape, type_name=up_type, spread=0.1) for each in node.up)
    compare(Subject("cuda", tolerance=0.004), replace(node, up=up), steps=[[2], [30]])
    assert machine.kernels["elementwise"] == (0 if up_type == "MXFP4" else 2)


def test_mxfp4_in_the_width_of_gpt_oss(machine):
    node = linear("y", embed(2880), 20, "MXFP4")
    compare(Subject("cuda", tolerance=0.002), node, steps=[[1], [20]])


def test_every_code_of_mxfp4_is_exact_in_every_place(machine):
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (320, 4, 17), np.uint8)
    blocks[:, :, 0] = random.integers(127 - 23, 127 + 14, (320, 4))  # from float16's least value to near its greatest
    table = Weight(name="x", type=WEIGHT_TYPES["MXFP4"], shape=(320, 128), storage=blocks.tobytes())
    compare(Subject("cuda", tolerance=0), ops.Embed(name="y", table=table), steps=[[120]])


def test_mamba_with_the_largest_state(machine):
    node = RECURRENT_OPERATIONS["Mamba2"](heads=2, head_size=7, groups=1, state_size=256)
    compare(Subject("cuda", tolerance=1e-4), node, steps=[[9, 2], [1]])


@pytest.mark.parametrize("tokens", [3, 40])
def test_bf16_is_multiplied_in_bf16_whose_range_is_float32s(tokens, machine):
    huge = ops.Scale(name="huge", x=embed(64, type_name="BF16"), factor=1e7)
    compare(Subject("cuda", tolerance=0.01), linear("y", huge, 24, "BF16"), steps=[[tokens]])


def test_a_large_matrix_is_packed_in_parts_and_a_large_output_is_fetched_after_the_step(machine, monkeypatch):
    monkeypatch.setattr("runtime_core_cuda.storage._WEIGHTS_AT_ONCE", 1000)
    monkeypatch.setattr("runtime_core_cuda.staging._PINNED_BYTES", 1)
    node = linear("y", embed(96, type_name="Q5_1"), 300, "Q5_0")
    compare(Subject("cuda", tolerance=0.003), node, steps=[[1], [40], [41], [42]])


def test_a_weight_beyond_float16_is_refused_by_name(machine):
    values = np.full((8, 8), 1e5, np.float32)
    weight = Weight(name="huge", type=WEIGHT_TYPES["F32"], shape=values.shape, storage=values.tobytes())
    with pytest.raises(UnsupportedError, match="huge has values beyond the range of float16"):
        compare(Subject("cuda"), replace(linear("y", embed(8), 8), weight=weight))


@pytest.mark.parametrize("type_name", ["F16", "BF16"])
def test_a_long_prefill_of_16_bit_weights_goes_through_cublas(type_name, machine, tmp_path):
    model, tokens = write_tiny_model(tmp_path / "model.gguf", width=32, types=[type_name]), random_tokens(130)
    with LLM(model, device="cuda") as llm, LLM(model, device="numpy") as reference:
        expect_close(llm.logits(tokens), reference.logits(tokens), 0.05 if type_name == "BF16" else 0.01, "logits")
    assert machine.calls["gemmEx"] == 15
