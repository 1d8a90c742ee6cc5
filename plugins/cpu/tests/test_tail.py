"""Layers that share an earlier layer's KV run only for the selected rows."""

from dataclasses import replace

import pytest

from runtime_core.graph import Graph, ops
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired
from runtime_core_cpu import structs
from runtime_core_cpu.tail import with_selected_tail
from tests.support.shapes import attention, linear, rope

EXACT = Subject("cpu", backend_options={"activations": "f32", "kv_type": "f32"}, tolerance=1e-4)


def sharing_layers(**settings):
    """Two caches, one of which has a window, and a later layer on each."""
    near = replace(attention(16, 4, 2, window=70), name="near")
    cache = ops.KVWrite(name="far kv", keys=linear("far k", near, 32), values=linear("far v", near, 32), head_size=16)
    x = far = ops.Attention(name="far", queries=near, cache=cache, scale=0.25)
    for earlier in (near, far):
        name = f"after {earlier.name}"
        later = replace(earlier, name=name, queries=rope(linear(f"{name} q", x, 64), 16), **settings)
        x = ops.Add(name=f"{name} sum", left=ops.Input(name=f"{name} input", columns=64), right=later)
    return x


def selected(x):
    return Graph({"y": ops.SelectRows(name="rows", x=x)})


@pytest.mark.parametrize(
    "rows", [slice(-1, None), slice(None, None, 3), slice(2, None), slice(None, None, -1)], ids=str
)
def test_any_selection_gives_the_rows_of_the_whole_graph(rows):
    with paired(EXACT, selected(sharing_layers())) as pair:
        pair.reset(512)
        pair.advance([120], rows=slice(0))
        for counts in ([120, 5], [1, 1], [40, 9, 3], [1]):
            pair.advance(counts, rows=rows)
        operations = pair.runner.program._operations
        assert [op.selected for op in operations if op.kind == structs.ATTEND] == [False, True, True, True]


def test_a_graph_is_left_alone_if_it_shares_no_cache_or_needs_every_row():
    for graph in (
        selected(attention(16, 4, 2)),
        Graph({"y": sharing_layers()}),
        selected(sharing_layers(causal=False)),
    ):
        assert with_selected_tail(graph) is graph
