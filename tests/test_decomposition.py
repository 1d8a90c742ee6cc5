"""A device that lacks an operation runs its decomposition, and only then does the layer go to another device."""

import logging

import numpy as np
import pytest

from runtime_core import LLM, DeviceError
from runtime_core.backend import DeviceKind
from runtime_core.graph import Graph, graph_digest, ops
from runtime_core.graph.decomposition import decompose_graph
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired
from runtime_core.testing.tiny import VOCAB_SIZE, random_weight
from tests.support.families import FAMILIES
from tests.support.probe import Probe
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import random_tokens, save_tiny

TOKENS = random_tokens(150)
SCALINGS = (ops.Scale, ops.ScaleColumns, ops.ScaleByPosition)
X = ops.Embed(name="x", table=random_weight("x", VOCAB_SIZE, 32))


@pytest.fixture(scope="module")
def ministral(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("ministral"), **FAMILIES["Ministral 3"])
    return folder, reference_logits(load_reference(folder), TOKENS)


@pytest.fixture
def card(install_plugin):
    device = Probe()
    install_plugin("card", **device.plugin(id="0", kind=DeviceKind.DISCRETE, automatic=True))
    return device


def lacks_scalings(node):
    return isinstance(node, SCALINGS)


def test_a_layer_stays_on_a_device_that_can_run_its_decomposition(ministral, card, caplog):
    card.refuses = lacks_scalings
    with caplog.at_level(logging.INFO, "runtime_core"), LLM(ministral[0]) as llm:
        assert llm.device == "card:0"
        np.testing.assert_allclose(llm.logits(TOKENS), ministral[1], atol=5e-4)
    assert "decompose on card:0: it has no kernel for ScaleByPosition" in caplog.text
    assert [len(step.inputs) for step in card.steps] == [1]  # which both layers share


def test_a_device_with_the_operation_gets_it_as_it_is(ministral, card):
    with LLM(ministral[0]) as llm:
        llm.logits(TOKENS)
    assert [step.inputs for step in card.steps] == [{}]


def test_a_layer_moves_if_its_decomposition_is_refused_too(ministral, card):
    card.refuses = lambda node: node.name == "model.layers.0.self_attn.q_by_position"
    with LLM(ministral[0]) as llm:
        assert llm.device.startswith("card:0=0,")
        assert llm.device.endswith("=1,card:0=1")
        np.testing.assert_allclose(llm.logits(TOKENS), ministral[1], atol=0.05)
    with pytest.raises(DeviceError, match=r"q_by_position \(ScaleByPosition\), nor the Multiply in its decomposition"):
        LLM(ministral[0], device="card")


def test_inputs_are_shared_only_where_their_rows_are_equal(backend):
    """Each of these differs from another in just one thing, and is compared with NumPy's own operation."""
    selected = ops.SelectRows(name="selected", x=X)
    wide = ops.Concat(name="wide", left=X, right=X)
    nodes = [
        ops.ScaleByPosition(name=f"{x.name} {beta} {interval}", x=x, beta=beta, interval=interval)
        for x, beta, interval in ((X, 1, 3), (X, 2, 3), (X, 1, 4), (selected, 1, 3), (wide, 1, 3))
    ]
    factors = np.linspace(1, 5, 32, dtype=np.float32)
    nodes += [ops.ScaleColumns(name=f"columns {n}", x=X, factors=factors[::n].copy()) for n in (1, -1)]
    with paired(Subject(backend, tolerance=1e-5), Graph({node.name: node for node in nodes})) as pair:
        for counts in ([19], [1, 7], [1, 1]):
            pair.advance(counts, rows=slice(1, None, 3))


def test_a_decomposition_is_decomposed_in_turn_and_keeps_names_and_cuts():
    scaled = ops.Scale(name="scaled", x=X, factor=3)
    graph = decompose_graph(
        Graph({"y": ops.SiLU(name="y", x=scaled)}, cuts=[scaled]), lambda node: not lacks_scalings(node)
    )
    assert [type(node) for node in graph.nodes] == [ops.Embed, ops.Input, ops.Multiply, ops.SiLU]
    assert (graph.cuts, graph.cuts[0].name) == (graph.nodes[2:3], "scaled")


def test_a_decomposed_graph_is_found_again_in_the_disk_cache():
    def digest(beta):
        graph = Graph({"y": ops.ScaleByPosition(name="y", x=X, beta=beta, interval=3)})
        graphs.append(decompose_graph(graph, lambda node: not lacks_scalings(node)))  # kept, so no address is reused
        return graph_digest(graphs[-1])

    graphs = []
    assert digest(0.1) == digest(0.1) != digest(0.2)
