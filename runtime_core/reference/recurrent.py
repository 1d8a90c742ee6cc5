"""The recurrent operations, token by token. `slots` is an operation's buffer, as float32 [slots, floats in a slot]."""

from collections.abc import Iterator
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
    size = node.key_size * node.width
    queries = _unit_heads(node, qkv[:, :key_width]) * node.key_size**-0.5
    inputs = np.hstack([qkv[:, key_width:], a, b])
    result = np.empty((len(qkv), node.value_heads, 1, node.value_size), np.float32)
    for each in _sequences(step, slots):
        rows = np.vstack([each.source[size:].reshape(-1, inputs.shape[1])[: each.replayed], inputs[each.rows]])
        state = each.source[:size].reshape(node.value_heads, node.key_size, node.value_size)
        committed = len(rows) - each.tentative
        each.target[:size] = state.ravel()
        for index, (k, v, decay, beta) in enumerate(zip(*_delta_inputs(node, rows), strict=True)):
            state = decay * state
            state += k.swapaxes(1, 2) * (beta * (v - k @ state))
            if index == committed - 1:
                each.target[:size] = state.ravel()
            if index >= each.replayed:
                row = each.rows.start + index - each.replayed
                result[row] = queries[row] @ state
        each.target[size:][: rows[committed:].size] = rows[committed:].ravel()
    return result.reshape(len(qkv), -1)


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
