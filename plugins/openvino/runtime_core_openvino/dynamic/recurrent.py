"""The recurrent operations on OpenVINO's paged kernels, with the replay of tentative tokens around them."""

from typing import Any

import numpy as np

from runtime_core.graph import ops
from runtime_core_openvino.dynamic.recurrent_kernels import paged_causal_conv, paged_gated_delta, paged_selective_ssm
from runtime_core_openvino.dynamic.slots import REPLAY_INPUTS, SCAN_INPUTS, SEQUENCE_INPUTS, SlotLayout
from runtime_core_openvino.vendor import op, parameter

_NORM_EPSILON = 1e-6


class PagedRecurrence:
    """Makes the recurrent nodes of one model, and the parameters and results that they need.

    If slots have no room for tentative tokens, the model has nothing that replays or keeps them.
    """

    def __init__(self, layout: SlotLayout) -> None:
        self._layout = layout
        self._tables = {table: parameter(table.name, [-1, *table.shape], np.float32) for table in layout.tables}
        self._sequences = [parameter(name, [-1], np.int32) for name in SEQUENCE_INPUTS if layout.states]
        self._rows = [parameter(name, [-1], np.int32) for name in REPLAY_INPUTS if layout.tentative]
        self._scan = [parameter(name, [-1], np.int32) for name in SCAN_INPUTS if layout.scans_twice]
        self.parameters = [*self._tables.values(), *self._sequences, *self._rows, *self._scan]
        self.results: list[Any] = []  # the inputs of the tentative tokens, for each node in the graph's order

    def convolve(self, node: ops.CausalConv, x: Any) -> Any:
        taps = op.constant(np.ascontiguousarray(node.taps.to_float().T[:, None]))
        states = self._tables[self._layout.states[node]]
        return self._own(paged_causal_conv(self._with_replayed(node, x), states, taps, self._sequences))

    def gated_delta(self, node: ops.GatedDelta, qkv: Any, a: Any, b: Any) -> Any:
        key_width = node.key_heads * node.key_size
        if self._layout.tentative:
            q, kv = op.variadic_split(qkv, 1, [key_width, -1]).outputs()
            rows = self._with_replayed(node, op.concat([kv, a, b], 1))
            k, v, a, b = op.variadic_split(rows, 1, [key_width, node.width, node.value_heads, -1]).outputs()
            q = self._with_any_for_replayed(q)
        else:
            q, k, v = op.variadic_split(qkv, 1, [key_width, key_width, -1]).outputs()
        heads = [
            _unit_heads(node, q),
            _unit_heads(node, k),
            op.reshape(v, [-1, node.value_heads, node.value_size], False),
        ]
        log_decay = op.multiply(op.softplus(op.add(a, node.bias.to_float())), node.rate.to_float())
        states = self._tables[self._layout.states[node]]
        return self._own(paged_gated_delta(heads, states, log_decay, op.sigmoid(b), self._sequences))

    def mamba2(self, node: ops.Mamba2, xbc: Any, dt: Any) -> Any:
        group_width = node.groups * node.state_size
        x, b, c = op.variadic_split(xbc, 1, [node.width, group_width, -1]).outputs()
        if self._scan:
            *sequences, order, own = self._scan
            rows = op.gather(self._with_replayed(node, op.concat([x, b, dt], 1)), order, 0)
            parts = op.variadic_split(rows, 1, [node.width, group_width, -1]).outputs()
            queries = op.gather(self._with_any_for_replayed(c), order, 0)
            scanned = op.gather(self._scan_states(node, sequences, queries, *parts), own, 0)
        else:
            scanned = self._scan_states(node, self._sequences, c, x, b, dt)
        skipped = op.multiply(x, node.skip.to_float().repeat(node.head_size, axis=1))
        return op.add(op.reshape(scanned, [-1, node.width], False), skipped)

    def _scan_states(self, node: ops.Mamba2, sequences: list[Any], c: Any, x: Any, b: Any, dt: Any) -> Any:
        heads = op.reshape(x, [-1, node.heads, node.head_size], False)
        groups = [op.reshape(each, [-1, node.groups, node.state_size], False) for each in (b, c)]
        steps = op.softplus(op.add(dt, node.bias.to_float()))
        states = self._tables[self._layout.states[node]]
        return paged_selective_ssm(op.constant(node.rate.to_float()[0]), steps, [heads, *groups], states, sequences)

    def _with_replayed(self, node: ops.Recurrent, x: Any) -> Any:
        """Put each sequence's replayed rows before its own, and make a result of the rows that stay tentative."""
        if not self._layout.tentative:
            return x
        replayed, order, _, kept = self._rows
        table = self._layout.inputs[node]
        stored = op.reshape(self._tables[table], [-1, table.shape[1]], False)
        rows = op.gather(op.concat([x, op.gather(stored, replayed, 0)], 0), order, 0)
        self.results.append(op.gather(rows, kept, 0))
        return rows

    def _with_any_for_replayed(self, queries: Any) -> Any:
        """A replayed token's result is dropped, so its query is not kept, and the step's last one stands in."""
        _, order, own, _ = self._rows
        return op.gather(queries, op.minimum(order, op.subtract(op.shape_of(own, "i32"), np.int32(1))), 0)

    def _own(self, rows: Any) -> Any:
        """Drop the results of the replayed tokens."""
        if not self._layout.tentative:
            return rows
        _, _, own, _ = self._rows
        return op.gather(rows, own, 0)


def _unit_heads(node: ops.GatedDelta, x: Any) -> Any:
    """Normalise queries or keys. The kernel could, but it would do so again for every column of the state."""
    heads = op.normalize_l2(op.reshape(x, [-1, node.key_heads, node.key_size], False), [2], _NORM_EPSILON, "add")
    # The kernel knows only the order in which neighbours share a key head, so tiled heads each get their own.
    return op.gather(heads, node.key_head_of, 1) if node.tiled and node.value_heads > node.key_heads else heads
