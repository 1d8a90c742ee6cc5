"""What each operation computes. Each function takes its node, the pass, and the values of the node's inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Program, State, argmax, host_view, rope_angles
from runtime_core.graph import Node, Step, Weight, ops

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Pass:
    """What an operation may need beside its inputs, during one step."""

    step: Step
    state: State
    program: Program
    values: Callable[[Weight], Array]

    def is_windowed(self, cache: ops.KVWrite) -> bool:
        return cache.name in self.program.windowed


def linear(node: ops.Linear, current: Pass, x: Array) -> Array:
    product = x @ current.values(node.weight).T
    return product if node.bias is None else product + current.values(node.bias)


def rms_norm(node: ops.RMSNorm, current: Pass, x: Array) -> Array:
    runs = x.reshape(-1, node.gain.columns)
    runs = runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + node.epsilon)
    return np.reshape(runs * current.values(node.gain), x.shape)


def rope(node: ops.RoPE, current: Pass, x: Array) -> Array:
    angles = rope_angles(current.step.positions, node.frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = np.split(x.reshape(len(x), -1, node.head_size), 2, axis=2)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2).reshape(x.shape)


def scale_by_position(node: ops.ScaleByPosition, current: Pass, x: Array) -> Array:
    positions = current.step.positions
    return x * node.factors(positions[current.step.rows] if node.selected else positions)


def kv_write(node: ops.KVWrite, current: Pass, keys: Array, values: Array) -> Array:
    cache = host_view(current.state[node.name]).view(np.float32).reshape(-1, 2, node.heads, node.head_size)
    slots = current.step.new_slots(current.program.block_size, windowed=current.is_windowed(node))
    cache[slots] = np.stack([keys, values], axis=1).reshape(-1, *cache.shape[1:])
    return cache


def attention(node: ops.Attention, current: Pass, queries: Array, cache: Array) -> Array:
    result = np.empty_like(queries)
    for sequence, (start, stop) in enumerate(pairwise(current.step.starts)):
        slots = current.step.slots(sequence, current.program.block_size, windowed=current.is_windowed(node.cache))
        # [KV heads, 1, length, head size] each, against [KV heads, query heads for each, tokens, head size]
        keys, values = cache[slots].transpose(1, 2, 0, 3)[:, :, None]
        own = (
            queries[start:stop].reshape(stop - start, node.cache.heads, -1, node.cache.head_size).transpose(1, 2, 0, 3)
        )
        scores = own @ keys.swapaxes(2, 3) * node.scale

        index = np.arange(keys.shape[2])
        distance = index[start - stop :, None] - index
        if node.causal:
            scores[..., distance < 0] = -np.inf
        if node.window is not None:
            scores[..., abs(distance) >= node.window] = -np.inf

        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = weights @ values / weights.sum(axis=3, keepdims=True)
        result[start:stop] = mixed.transpose(2, 0, 1, 3).reshape(stop - start, -1)
    return result


OPERATIONS: dict[type[Node], Callable[..., Array]] = {
    ops.Embed: lambda node, current: node.table.to_float(current.step.tokens),
    ops.Input: lambda node, current: current.step.inputs[node.name],
    ops.Linear: linear,
    ops.RMSNorm: rms_norm,
    ops.RoPE: rope,
    ops.KVWrite: kv_write,
    ops.Attention: attention,
    ops.SiLU: lambda node, current, x: x / (1 + np.exp(-x)),
    ops.GELU: lambda node, current, x: 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ops.Add: lambda node, current, left, right: left + right,
    ops.Multiply: lambda node, current, left, right: left * right,
    ops.Scale: lambda node, current, x: x * node.factor,
    ops.ScaleColumns: lambda node, current, x: x * node.factors,
    ops.ScaleByPosition: scale_by_position,
    ops.Softcap: lambda node, current, x: node.cap * np.tanh(x / node.cap),
    ops.Concat: lambda node, current, left, right: np.hstack([left, right]),
    ops.PreviousRow: lambda node, current, x: np.vstack([np.zeros_like(x[:1]), x[:-1]]),
    ops.SelectRows: lambda node, current, x: x[current.step.rows],
    ops.Argmax: lambda node, current, x: argmax(x),
}
