"""The recurrent operations, token by token. `slots` is an operation's buffer, as float32 [slots, floats in a slot]."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from runtime_core.graph import Step, ops
from runtime_core.graph.quants import Floats


class _Sequence(NamedTuple):
    rows: slice  # in the step
    source: Floats
    target: Floats
    replayed: int
    tentative: int


def causal_conv(node: ops.CausalConv, step: Step, slots: Floats, x: Floats) -> Floats:
    """A slot holds the latest rows of `x`: those that the taps still reach, and then the tentative ones."""
    taps = node.taps.to_float()
    reach = len(taps) - 1
    result = np.empty_like(x)
    for each in _sequences(step, slots):
        own = x[each.rows]
        rows = np.vstack([each.source.reshape(-1, node.width)[: reach + each.replayed], own])
        result[each.rows] = sum(tap * rows[each.replayed + index :][: len(own)] for index, tap in enumerate(taps))
        kept = rows[len(rows) - reach - each.tentative :]
        each.target[: kept.size] = kept.ravel()
    return result


def gated_delta(node: ops.GatedDelta, step: Step, slots: Floats, qkv: Floats, a: Floats, b: Floats) -> Floats:
    """A slot holds every head's state, and then the k, v, a and b of each tentative token."""
    key_width = node.key_heads * node.key_size
    queries = _unit_heads(node, qkv[:, :key_width]) * node.key_size**-0.5

    def update(state: Floats, row: Floats) -> Floats:
        k, v, decay, beta = (each[0] for each in _delta_inputs(node, row[None]))
        state = decay * state
        return np.asarray(state + k.swapaxes(1, 2) * (beta * (v - k @ state)))

    return _scan(step, slots, queries, np.hstack([qkv[:, key_width:], a, b]), node.value_size, update)


def mamba2(node: ops.Mamba2, step: Step, slots: Floats, xbc: Floats, dt: Floats) -> Floats:
    """A slot holds every head's state, and then the x, b and dt of each tentative token."""
    rate, bias, skip = (weight.to_float().reshape(-1, 1, 1) for weight in (node.rate, node.bias, node.skip))
    group_of = np.arange(node.heads) // (node.heads // node.groups)
    xb, c = np.hsplit(xbc, [node.width + node.groups * node.state_size])

    def update(state: Floats, row: Floats) -> Floats:
        x, b, own_dt = np.split(row, [node.width, xb.shape[1]])
        size = np.logaddexp(0, own_dt[:, None, None] + bias)
        added = b.reshape(node.groups, -1, 1)[group_of] * size * x.reshape(node.heads, 1, -1)
        return np.asarray(np.exp(rate * size) * state + added)

    queries = c.reshape(len(c), node.groups, 1, -1)[:, group_of]
    scanned = _scan(step, slots, queries, np.hstack([xb, dt]), node.head_size, update)
    return np.asarray(scanned + skip.repeat(node.head_size) * xbc[:, : node.width])


def _scan(
    step: Step,
    slots: Floats,
    queries: Floats,
    inputs: Floats,
    value_size: int,
    update: Callable[[Floats, Floats], Floats],
) -> Floats:
    """Update the states with each row of `inputs`, and read them with its `queries`, [rows, heads, 1, their size]."""
    _, heads, _, key_size = queries.shape
    size = heads * key_size * value_size
    result = np.empty((len(inputs), heads, 1, value_size), np.float32)
    for each in _sequences(step, slots):
        rows = np.vstack([each.source[size:].reshape(-1, inputs.shape[1])[: each.replayed], inputs[each.rows]])
        state = each.source[:size].reshape(heads, key_size, value_size)
        committed = len(rows) - each.tentative
        each.target[:size] = state.ravel()
        for index, row in enumerate(rows):
            state = update(state, row)
            if index == committed - 1:
                each.target[:size] = state.ravel()
            if index >= each.replayed:
                place = each.rows.start + index - each.replayed
                result[place] = queries[place] @ state
        each.target[size:][: rows[committed:].size] = rows[committed:].ravel()
    return result.reshape(len(inputs), -1)


def sigmoid(x: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-x)))


def _sequences(step: Step, slots: Floats) -> Iterator[_Sequence]:
    assert step.recurrence
    for (start, stop), source, target, replayed, tentative in zip(pairwise(step.starts), *step.recurrence, strict=True):
        read = slots[source] if source else np.zeros_like(slots[0])
        yield _Sequence(slice(start, stop), read, slots[target], replayed, tentative)


def _delta_inputs(node: ops.GatedDelta, rows: Floats) -> tuple[Floats, ...]:
    """The k, v, decay and beta of rows of k, v, a and b. Each is [rows, value heads, 1, its size]."""
    k, v, a, b = np.split(rows, np.cumsum([node.key_heads * node.key_size, node.width, node.value_heads]), axis=1)
    decay = np.exp(node.rate.to_float() * np.logaddexp(0, a + node.bias.to_float()))
    return _unit_heads(node, k), *(x.reshape(len(rows), node.value_heads, 1, -1) for x in (v, decay, sigmoid(b)))


def _unit_heads(node: ops.GatedDelta, x: Floats) -> Floats:
    """Normalise each head of queries or keys, and give each value head its own."""
    heads = x.reshape(len(x), node.key_heads, 1, node.key_size)[:, node.key_head_of]
    return np.asarray(heads / np.sqrt((heads * heads).sum(axis=3, keepdims=True) + 1e-6))
