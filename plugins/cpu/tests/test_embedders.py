"""An embedder's default precision, and the short cuts that its kernels take."""

from dataclasses import replace

import numpy as np
import pytest

from plugins.cpu.tests.test_arithmetic import loaded, options, table  # noqa: F401
from runtime_core import LLM
from runtime_core.backend import host_device
from runtime_core.graph import ops
from runtime_core.testing.tiny import random_tokens
from runtime_core_cpu import structs
from runtime_core_cpu.library import instruction_sets
from tests.support.embedders import QUERY, TEXTS, save_embedder, save_reranker
from tests.support.shapes import attention, linear

WITH_BF16 = [name for name, isa in instruction_sets().items() if isa.extensions & structs.BF16_DOT]
WITHOUT_BF16 = next(name for name in instruction_sets() if name not in WITH_BF16)
needs_bf16 = pytest.mark.skipif(not WITH_BF16, reason="this CPU has no BF16 products")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), "bert", {"pooling_mode_mean_tokens": True})


@pytest.fixture
def name_the_cpu(monkeypatch):
    def give(name):
        device = replace(host_device(priority=0), name=name)
        monkeypatch.setattr("runtime_core_cpu.device.host_device", lambda priority: device)

    return give


@needs_bf16
@pytest.mark.parametrize(
    ("cpu", "given", "rounds"),
    [
        ("AMD EPYC", {}, True),
        ("AMD EPYC", {"activations": "f32"}, False),
        ("AMD EPYC", {"instructions": WITHOUT_BF16}, False),
        ("Intel(R) Xeon(R)", {}, False),
    ],
)
def test_an_embedder_runs_in_bf16_only_where_that_is_faster(cpu, given, rounds, embedder, name_the_cpu):
    name_the_cpu(cpu)
    with LLM(embedder, device="cpu", kv_type="f32", backend_options=given) as llm:
        vectors = llm.embed(TEXTS)
        np.testing.assert_array_equal(vectors, [llm.embed([text])[0] for text in TEXTS])
    with LLM(embedder, device="numpy") as llm:
        error = np.linalg.norm(vectors - llm.embed(TEXTS), axis=1).max()
    assert 1e-4 < error < 0.03 if rounds else error < 1e-5


@needs_bf16
def test_a_reranker_keeps_its_stored_weights(tmp_path, name_the_cpu):
    name_the_cpu("AMD EPYC")
    model = save_reranker(tmp_path, "bert")
    with LLM(model, device="cpu", kv_type="f32") as llm, LLM(model, device="numpy") as reference:
        np.testing.assert_allclose(llm.rerank(QUERY, TEXTS), reference.rerank(QUERY, TEXTS), atol=1e-5)


@pytest.mark.parametrize("instructions", WITH_BF16)
@pytest.mark.parametrize("function", [ops.ErfGELU, ops.ReLU])
@pytest.mark.parametrize("width", [8, 152, 256])
def test_a_product_prepares_the_next_ones_input_with_the_same_bits(width, function, instructions, monkeypatch):
    x = table(np.random.default_rng(0).standard_normal((70, 32)))
    node = linear("y", function(name="hidden", x=linear("up", x, width, "BF16")), 32, "BF16")

    def results():
        with loaded(node, {"instructions": instructions}) as (run, program):
            return [run(range(count)).tobytes() for count in (1, 6, 9, 70)], len(program._operations)

    found, operations = results()
    monkeypatch.setattr("runtime_core_cpu.plan.hand_over", lambda build: None)
    assert results() == (found, operations + 1)


@pytest.mark.parametrize("instructions", WITH_BF16)
def test_a_result_that_another_node_reads_stays_a_float(instructions):
    x = table(np.random.default_rng(0).standard_normal((9, 32)))
    first = linear("first", x, 32, "BF16")
    second = linear("second", first, 32, "BF16")
    found = []
    for node in (first, second, ops.Multiply(name="y", left=first, right=second)):
        with loaded(node, {"instructions": instructions}) as (run, _):
            found.append(run(range(9)))
    np.testing.assert_array_equal(found[0] * found[1], found[2])


@pytest.mark.parametrize("size", [32, 96])
def test_heads_are_rounded_alike_in_groups_and_alone(size, options):  # noqa: F811
    tokens, node, results = random_tokens(90), attention(size, 2, 2), set()
    for chunk in (90, 1, 37):
        with loaded(node, options) as (run, _):
            results.add(b"".join(run(tokens[at : at + chunk], [5] * 3).tobytes() for at in range(0, 90, chunk)))
    assert len(results) == 1
