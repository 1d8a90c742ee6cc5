"""Layers that have no KV of their own, as Gemma 4's last ones, need to run only for the rows whose logits are wanted.

Such layers are a graph's tail. The kernels can attend from selected rows alone, so `SelectRows` is moved before it.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from runtime_core.graph import Graph, Node, Step, ops

_NEED_EVERY_ROW = (
    *(ops.Input, ops.Embed, ops.PreviousRow, ops.Recurrent),
    *(ops.KVWrite, ops.LatentAttention, ops.SpanAttention),
)


def with_selected_tail(graph: Graph) -> Graph:
    """The same outputs from fewer rows. A graph whose tail has no attention to a shared cache is returned as it is."""
    attention = graph.find(ops.BaseAttention)
    readers = Counter(node.cache for node in attention)
    shared = {node for node in attention if readers[node.cache] > 1}
    if not shared or shared.isdisjoint(tail := _tail_of(graph)):
        return graph
    copies: dict[Node, Node] = {}
    selections: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in tail:
            for source in node.inputs:
                if source not in selections and not isinstance(source, ops.KVWrite):
                    selections[source] = ops.SelectRows(name=f"{source.name}.for_tail", x=source)
            selections[node] = node.with_inputs(selections)
        elif isinstance(node, ops.SelectRows) and node.x in tail:
            copies[node] = selections[node.x]
        else:
            copies[node] = node.with_inputs(copies)
    return Graph({name: copies[node] for name, node in graph.outputs.items()})


def of_selected_rows(step: Step) -> Step:
    """The step as the tail sees it. Each run of neighbouring rows is a sequence, with all before it in its past."""
    rows = step.rows
    if np.array_equal(rows, np.arange(len(step.tokens))):
        return step
    owners = np.searchsorted(step.starts, rows, side="right") - 1
    firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.diff(owners, prepend=-1) != 0))
    owners = owners[firsts]
    return replace(
        step,
        tokens=step.tokens[rows],
        positions=step.positions[rows],
        starts=np.append(firsts, len(rows)).astype(np.int32),
        past_lengths=step.past_lengths[owners] + rows[firsts] - step.starts[owners],
        block_tables=step.block_tables[owners],
        window_tables=step.tables(windowed=True)[owners],
        recurrence=None,
    )


def _tail_of(graph: Graph) -> set[Node]:
    """The nodes of which only the selected rows are ever read, and which can compute those alone."""
    read_whole = set(graph.outputs.values())
    tail = set()
    for node in reversed(graph.nodes):
        sees_ahead = isinstance(node, ops.Attention) and not node.causal
        if not (node.selected or node in read_whole or sees_ahead or isinstance(node, _NEED_EVERY_ROW)):
            tail.add(node)
        elif not isinstance(node, ops.SelectRows):
            read_whole.update(node.inputs)
    return tail
