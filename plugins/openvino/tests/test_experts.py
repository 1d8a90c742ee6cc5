"""Mixtures of experts: what is computed, what is kept in memory, and parts that hold only half of a layer."""

import math
import platform
import re
from dataclasses import replace

import numpy as np
import pytest

from runtime_core import LLM
from runtime_core.backend import host_device, progress
from runtime_core.graph import WEIGHT_TYPES, Graph, Weight, ops
from runtime_core.testing import Subject
from runtime_core.testing.experts import EXPERT_OPERATIONS, experts
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import VOCAB_SIZE
from runtime_core_openvino import hardware, weights
from runtime_core_openvino.vendor import ov
from tests.support.families import MIXTURES
from tests.support.probe import Probe
from tests.support.processes import python
from tests.support.shapes import compare
from tests.support.sweeps import sweep
from tests.support.tiny import random_tokens, save_tiny

CPU = "openvino:CPU"
MIXED = ("Q4_K", "Q8_0", "F16")
SHAPES = ["dynamic", "static"]


def table(name, row):
    """A node that gives every token this row."""
    values = np.tile(np.float32(row), (VOCAB_SIZE, 1))
    weight = Weight(name=name, type=WEIGHT_TYPES["F32"], shape=values.shape, storage=values.tobytes())
    return ops.Embed(name=name, table=weight)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mixture"), **MIXTURES["Mixtral"])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc's malloc")
@pytest.mark.usefixtures("empty_cache")
def test_only_the_chosen_experts_are_multiplied():
    """oneDNN logs the size of every product that it runs, so this counts multiplications and not their effects.

    The steps are short, since OpenVINO pads an expert's rows once it has four.
    """
    script = """
from runtime_core.graph import Graph
from runtime_core.testing import Subject
from runtime_core.testing.experts import experts
from runtime_core.testing.pair import paired

node = experts(("Q8_0", "Q4_0", "F16"), count=40, active=2, width=64, hidden_width=96)
with paired(Subject("openvino:CPU"), Graph({"y": node})) as pair:
    for counts in ([1], [1], [3, 6]):
        print("step", flush=True)
        pair.advance(counts)
        print("chosen", (node.routing.table.to_float(pair.last_step.tokens) != 0).sum(), flush=True)
"""
    # While it logs, oneDNN reads a flag that it never set and fails at random, unless malloc gives zeroed memory.
    zeroed = {"MALLOC_PERTURB_": 255, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    steps = python("-c", script, ONEDNN_VERBOSE=1, **zeroed).stdout.split("step\n")[1:]
    chosen = [int(re.search(r"chosen (\d+)", step)[1]) for step in steps]
    sizes = [re.findall(r",exec,.*,mb(\d+)ic(\d+)oc(\d+),", step) for step in steps]
    multiplications = [sum(math.prod(map(int, size)) for size in step) for step in sizes]
    assert chosen == [2, 2, 17]  # one token has a routing weight of zero
    assert multiplications == [count * 3 * 64 * 96 for count in chosen]


@pytest.mark.parametrize("routing", [[0, 0, 0], [0.5, 0.25, 2]], ids=["none", "more than active"])
def test_a_row_takes_its_first_active_experts_whose_routing_is_not_zero(routing):
    node = replace(experts(width=64, hidden_width=32), routing=table("routing", routing))
    compare(Subject(CPU), node, steps=([1], [5]))


def test_a_layer_may_have_a_single_expert():
    compare(Subject(CPU), experts(MIXED, count=1, active=1), steps=([1], [30]))


@pytest.mark.parametrize("router", ["SoftmaxRouter", "SigmoidRouter with groups"])
def test_a_logit_that_is_not_finite_spoils_its_row(router):
    node = EXPERT_OPERATIONS[router]()
    logits = ops.Input(name="given", columns=node.width)
    with paired(Subject(CPU), Graph({"y": node.with_inputs({node.logits: logits}), "x": node.logits})) as pair:
        pair.advance([4])
        pair.last_step.inputs["given"][1:, 7] = [np.nan, np.inf, -np.inf]
        routing = pair.scheduler.run(pair.last_step)["y"]
    assert np.isnan(routing).sum(axis=1).tolist() == [0, *[node.width] * 3]


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("shapes", sweep(SHAPES, usually=["dynamic"]))
def test_a_second_start_reads_experts_from_the_disk_cache(shapes, monkeypatch):
    subject = Subject(CPU, backend_options={"shapes": shapes})
    compare(subject, experts(MIXED), steps=[[9]])
    monkeypatch.setattr(ov.Core, "compile_model", lambda *arguments: pytest.fail("it was compiled again"))
    compare(subject, experts(MIXED), steps=[[9], [30, 2]])


@pytest.mark.usefixtures("empty_cache")
def test_experts_stay_compressed_and_their_memory_and_loading_are_reported(monkeypatch):
    node, noted = experts(MIXED), []
    monkeypatch.setattr(weights, "note_loaded", lambda weight: noted.append((weight, progress._current.get())))
    with paired(Subject(CPU), Graph({"y": node})) as pair:
        runtime_nodes = pair.runner.program.compiled.model.get_runtime_model().get_ops()
        needed = pair.device.memory_needed([node])
    products = [each for each in runtime_nodes if each.get_rt_info()["layerType"].astype(str) == "GatherMatmul"]
    elements = sorted(product.get_input_element_type(1).get_type_name() for product in products)
    assert elements == ["f32", "f32", "i4", "i8"]  # one float32 product is for the offsets of Q4_K
    constants = [port for product in products for port in product.inputs()[1::3]]  # the matrices and any scales
    assert needed == 2 * sum(math.prod(port.get_shape()) * port.get_element_type().bitwidth // 8 for port in constants)
    assert {weight for weight, shown in noted if shown} == set(node.weights)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("half", ["mixers", "experts"])
def test_a_part_may_hold_half_of_a_layer(half, shapes, mixture, install_plugin, monkeypatch):
    """The prompt's first steps select no row, so the last layer's experts then get none."""
    tokens = random_tokens(20)
    with LLM(mixture, device="numpy") as llm:
        expected = llm.logits(tokens, last=1), llm.logits(tokens[::-1])
    if half == "mixers":  # cpu_moe gives the experts to the CPU backend with the highest priority
        install_plugin("probe", **Probe().plugin(automatic=True, priority=1000))
    else:
        monkeypatch.setattr(hardware, "host_device", lambda priority: host_device(priority=1000))
    options = {"shapes": shapes, "kv_type": "f32"}
    device = CPU if half == "mixers" else "numpy"
    with LLM(mixture, device=device, cpu_moe=True, ctx_size=64, max_step_tokens=8, backend_options=options) as llm:
        np.testing.assert_allclose(llm.logits(tokens, last=1), expected[0], atol=5e-4)
        np.testing.assert_allclose(llm.logits(tokens[::-1]), expected[1], atol=5e-4)
        runners = llm._worker.post(lambda engine: list(engine.scheduler.runners)).result()
    ours = [bool(runner.graph.find(ops.Experts)) for runner in runners if runner.device.name == CPU]
    assert ours == ([False] * 3 if half == "mixers" else [True] * 2)


def test_a_cpu_without_the_compressed_kernel_refuses_experts(mixture):
    arguments = ["-m", "runtime_core", "run", mixture, "--device", CPU, "-p", "a"]
    assert re.search(r"openvino:CPU cannot run .*Router", python(*arguments, status=1, ONEDNN_MAX_CPU_ISA="AVX").stderr)
