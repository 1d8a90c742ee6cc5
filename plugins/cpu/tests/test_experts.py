"""Experts: packed or mapped, only the chosen ones, and the same whatever else is in the step."""

from dataclasses import replace

import numpy as np
import pytest

from plugins.cpu.tests.test_arithmetic import loaded, options, table  # noqa: F401
from runtime_core import LLM
from runtime_core.graph import WEIGHT_TYPES, Graph, ops
from runtime_core.testing import Subject
from runtime_core.testing.experts import experts
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import random_tokens, random_weight
from tests.support.families import MIXTURES
from tests.support.shapes import compare
from tests.support.tiny import save_tiny

TOKENS = random_tokens(90)


def experts_in(type_name):
    width = 256 if WEIGHT_TYPES[type_name].block_size > 32 else 96
    return experts((type_name,) * 3, width=width, hidden_width=width)


def compare_experts(subject, type_name):
    with paired(subject, Graph({"y": experts_in(type_name)}), leeway=2) as pair:
        for counts in ([1], [5]):
            pair.advance(counts)


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_mapped_experts_give_the_bits_of_packed_ones_and_take_no_memory(type_name, options):  # noqa: F811
    node, results, sizes = experts_in(type_name), set(), {}
    for kept in ("packed", "mapped"):
        with loaded(node, options | {"experts": kept}) as (run, program):
            results.add(run(TOKENS[:1]).tobytes() + run(TOKENS[:6]).tobytes() + run(TOKENS[:60]).tobytes())
            sizes[kept] = program.nbytes
    assert len(results) == 1
    assert sizes["packed"] - sizes["mapped"] == sum(weight.nbytes + -weight.nbytes % 64 for weight in node.weights)


@pytest.mark.parametrize("type_name", ["Q4_K", "Q5_0", "BF16"])
def test_mapped_experts_with_float_activations(type_name):
    given = {"experts": "mapped", "activations": "f32"}
    compare_experts(Subject("cpu", backend_options=given, tolerance=1e-5), type_name)


@pytest.mark.parametrize(("width", "hidden_width"), [(7, 9), (40, 17), (130, 48)])
def test_sizes_that_are_not_whole_panels(width, hidden_width, options):  # noqa: F811
    subject = Subject("cpu", backend_options=options | {"experts": "mapped"}, tolerance=1e-4)
    compare(subject, experts(width=width, hidden_width=hidden_width))


@pytest.mark.parametrize("kept", ["packed", "mapped"])
def test_an_expert_that_no_token_chose_is_not_computed(kept):
    node = experts(count=4, width=32, hidden_width=32)
    spoilt = random_weight("spoilt", 32, 32, mean=np.nan)
    routing = table(np.array([[0.5, 0, 0, 0.5], [0, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, np.nan]]))
    node = replace(node, routing=replace(routing, name="routing"), up=(node.up[0], spoilt, *node.up[2:]))
    with loaded(node, {"experts": kept}) as (run, _):
        rows = run(range(5))
    assert np.isfinite(rows).all(axis=1).tolist() == [True, True, True, False, True]
    assert not rows[2].any()


@pytest.mark.parametrize("kept", ["packed", "mapped"])
@pytest.mark.parametrize("gate_type", ["MXFP4", "Q8_0"])
def test_clamped_experts_stay_in_four_bits_at_a_width_of_2880(gate_type, kept):
    plain = experts((gate_type, "MXFP4", "MXFP4"), count=3, width=2880, hidden_width=96)
    fields = {name: getattr(plain, name) for name in ("name", "x", "routing", "active", "gate", "up", "down")}
    widths = {"gate_bias": 96, "up_bias": 96, "down_bias": 2880}
    biases = {name: random_weight(name, 3, width, type_name="F32") for name, width in widths.items()}
    node = ops.ClampedExperts(**fields, **biases, limit=1.5, steepness=1.702)
    given = {"experts": kept, "activations": "f32"}
    with paired(Subject("cpu", backend_options=given, tolerance=1e-5), Graph({"y": node})) as pair:
        for counts in ([1], [20]):
            pair.advance(counts)
        sizes = [buffer.nbytes for buffer in pair.runner.program._storage._buffers]
    tables = plain.x.table.nbytes + plain.routing.table.nbytes
    stored = sum(weight.nbytes for weights in node.projections for weight in weights)
    assert sizes[0] == pytest.approx(tables + stored * (kept == "packed"), rel=0.02)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_router_hides_no_nan(sigmoid, options):  # noqa: F811
    logits = np.ones((4, 20))
    logits[0, 19], logits[1, 7], logits[2, 3] = np.nan, np.inf, -np.inf
    settings = {"name": "y", "logits": table(logits), "active": 2, "renormalise": True}
    node = ops.SigmoidRouter(bias=random_weight("bias", 20), **settings) if sigmoid else ops.SoftmaxRouter(**settings)
    with loaded(node, options) as (run, _):
        assert np.isnan(run(range(4))).sum(axis=1).tolist() == [20, 20, 20, 0]


def test_results_do_not_depend_on_chunks_neighbours_or_threads(options):  # noqa: F811
    node, results = experts(("Q8_0", "Q8_0", "Q4_0"), count=5, width=96, hidden_width=64), set()
    for chunk, neighbour, threads in ((90, 0, 1), (1, 0, 2), (7, 1, 3), (45, 33, 64)):
        with loaded(node, options, threads) as (run, _):
            others = [[5] * neighbour] if neighbour else []
            results.add(b"".join(run(TOKENS[at : at + chunk], *others).tobytes() for at in range(0, 90, chunk)))
    assert len(results) == 1


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mixtral"), **MIXTURES["Mixtral"], num_hidden_layers=4)


def pool_bytes(model, **settings):
    with LLM(model, max_step_tokens=512, **{"device": "cpu"} | settings) as llm:
        return llm.stats()["devices"]["cpu:CPU"]["pool"]["used_bytes"]


def test_only_a_small_models_experts_are_packed(mixtral, monkeypatch):
    packed, mapped = (pool_bytes(mixtral, backend_options={"experts": kept}) for kept in ("packed", "mapped"))
    assert packed - mapped == pytest.approx(4 * 4 * 3 * 64 * 96 * 4, rel=0.01)
    assert pool_bytes(mixtral) == packed
    monkeypatch.setattr("runtime_core_cpu.device._LARGEST_PACKED_MODEL", 10**6)
    assert pool_bytes(mixtral) == mapped


def test_the_layers_of_a_split_share_their_scratch(mixtral):
    one, three = (pool_bytes(mixtral, device="numpy", cpu_moe=n, backend_options={"experts": "mapped"}) for n in (1, 3))
    assert 500_000 < one < three < 1.05 * one
