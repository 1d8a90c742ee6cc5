"""What the conformance suite leaves out of the recurrent operations: steps without a draft, and hard numbers."""

from dataclasses import replace

import pytest

from plugins.cann.tests.small_graphs import compared, decode
from runtime_core.graph import Graph
from runtime_core.testing import Subject, pair
from runtime_core.testing.recurrent import RECURRENT_OPERATIONS
from runtime_core.testing.tiny import random_weight
from runtime_core_cann.lowering import scan


@pytest.mark.parametrize("name", ["CausalConv", "GatedDelta", "Mamba2"])
def test_without_room_for_tentative_tokens(npu, monkeypatch, name):
    monkeypatch.setattr(pair, "_LIMITS", replace(pair._LIMITS, tentative=0))
    node = RECURRENT_OPERATIONS[name]()
    with compared(node) as both:
        both.advance([101, 1, 2])
        decode(both, 4, sequences=3)
        assert both.device.cache.stats()["hits"] == 2
        assert sum(both.runner.program.slot_bytes.values()) == 4 * node.state_floats(0)


def test_many_states_advance_a_few_at_a_time(npu, monkeypatch):
    node = RECURRENT_OPERATIONS["GatedDelta"]()
    monkeypatch.setattr(scan, "_MOST_STATE_FLOATS", 2 * node.state_floats(0))
    with compared(node) as both:
        both.advance([3] * 5, tentative=2)
        before = npu["aclnnInplaceIndexCopy"]
        decode(both, 1, sequences=5)
        assert npu["aclnnInplaceIndexCopy"] - before == 1 + 3  # the tentative rows, and the states in three parts
        decode(both, 3, sequences=5)


def test_tentative_tokens_on_both_sides_of_a_chunks_end(npu):
    with compared(RECURRENT_OPERATIONS["GatedDelta"]()) as both:
        for _ in range(2):  # the second step is padded to two chunks of 36, and its tentative tokens are 31 to 38
            both.advance([34], tentative=8)
            both.lengths[0] -= 3
        decode(both, 2)


@pytest.mark.parametrize("rate", [-1e-4, -300])
def test_one_key_repeated_with_a_state_that_stays_or_vanishes(npu, rate):
    """Equal keys make each chunk's triangular system as dense as it gets, and a fast decay tempts exp to overflow."""
    node = RECURRENT_OPERATIONS["GatedDelta"]()
    steady = {"qkv": (1, 0.01), "a": (4, 0.1), "b": (6, 0.1)}
    tables = {name: getattr(node, name) for name in steady}
    inputs = {
        name: replace(x, table=random_weight(name, *x.table.shape, mean=steady[name][0], spread=steady[name][1]))
        for name, x in tables.items()
    }
    node = replace(node, rate=random_weight("rate", 6, type_name="F32", mean=rate, spread=0), **inputs)
    with pair.paired(Subject("cann"), Graph({"y": node}), leeway=0.05) as both:
        both.advance([120])
        decode(both, 2)
