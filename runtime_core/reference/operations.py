"""What each operation computes. Each function takes its node, the pass, and the values of the node's inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import Program, State, argmax, host_view, rope_angles
from runtime_core.graph import Node, Step, Weight, ops
from runtime_core.reference.experts import experts, sigmoid_router, softmax_router
from runtime_core.reference.recurrent import causal_conv, gated_delta, sigmoid

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class Pass:
    """What an operation may need beside its inputs, during one step."""

    step: Step
    state: State
    program: Program
    values: Callable[[Weight], Array]

    _slots: dict[bool, tuple[Array, list[Array]]] = field(default_factory=dict)

    def slots(self, cache: ops.KVWrite) -> tuple[Array, list[Array]]:
        """The slots of the step's tokens in a cache, and those of each whole sequence. Layers share them."""
        windowed = cache.name in self.program.windowed
        if windowed not in self._slots:
            size = self.program.block_size
            sequences = range(len(self.step.past_lengths))
            whole = [self.step.slots(sequence, size, windowed=windowed) for sequence in sequences]
            self._slots[windowed] = self.step.new_slots(size, windowed=windowed), whole
        return self._slots[windowed]

    def states(self, node: ops.Recurrent) -> Array:
        """The node's buffer, with a row for each slot."""
        floats = self.program.slot_bytes[node.name] // 4
        return np.ndarray((self.state.slots, floats), np.float32, host_view(self.state[node.name]))


def linear(node: ops.Linear, current: Pass, x: Array) -> Array:
    product = x @ current.values(node.weight).T
    return product if node.bias is None else product + current.values(node.bias)


def rms_norm(node: ops.RMSNorm, current: Pass, x: Array) -> Array:
    runs = x.reshape(-1, node.gain.columns)
    runs = runs / np.sqrt((runs * runs).sum(axis=1, keepdims=True) / runs.shape[1] + node.epsilon)
    return np.reshape(runs * current.values(node.gain), x.shape)


def rope(node: ops.RoPE, current: Pass, x: Array) -> Array:
    angles = rope_angles(current.step.positions, node.frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = x.reshape(len(x), -1, 2, node.head_size // 2).transpose(2, 0, 1, 3)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2).reshape(x.shape)


def scale_by_position(node: ops.ScaleByPosition, current: Pass, x: Array) -> Array:
    positions = current.step.positions
    return x * node.factors(positions[current.step.rows] if node.selected else positions)


def kv_write(node: ops.KVWrite, current: Pass, keys: Array, values: Array) -> Array:
    cache = host_view(current.state[node.name]).view(np.float32).reshape(-1, 2, node.heads, node.head_size)
    slots, _ = current.slots(node)
    cache[slots] = np.concatenate([keys, values], axis=1).reshape(-1, *cache.shape[1:])
    return cache


def attention(node: ops.Attention, current: Pass, queries: Array, cache: Array) -> Array:
    result = np.empty_like(queries)
    _, slots_by_sequence = current.slots(node.cache)
    for slots, (start, stop) in zip(slots_by_sequence, pairwise(current.step.starts.tolist()), strict=True):
        # [KV heads, 1, length, head size] each, against [KV heads, query heads for each, tokens, head size]
        keys, values = cache[slots].transpose(1, 2, 0, 3)[:, :, None]
        own = (
            queries[start:stop].reshape(stop - start, node.cache.heads, -1, node.cache.head_size).transpose(1, 2, 0, 3)
        )
        scores = own @ keys.swapaxes(2, 3) * node.scale

        index = np.arange(keys.shape[2])
        distance = index[start - stop :, None] - index
        if node.causal:
            np.copyto(scores, -np.inf, where=distance < 0)
        if node.window is not None:
            np.copyto(scores, -np.inf, where=abs(distance) >= node.window)

        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = weights @ values / weights.sum(axis=3, keepdims=True)
        result[start:stop] = mixed.transpose(2, 0, 1, 3).reshape(stop - start, -1)
    return result


def silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))  # type: ignore[no-any-return]


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))  # type: ignore[no-any-return]


OPERATIONS: dict[type[Node], Callable[..., Array]] = {
    ops.Embed: lambda node, current: node.table.to_float(current.step.tokens),
    ops.Input: lambda node, current: current.step.inputs[node.name],
    ops.Linear: linear,
    ops.RMSNorm: rms_norm,
    ops.RoPE: rope,
    ops.KVWrite: kv_write,
    ops.Attention: attention,
    ops.CausalConv: lambda node, current, x: causal_conv(node, current.step, current.states(node), x),
    ops.GatedDelta: lambda node, current, *inputs: gated_delta(node, current.step, current.states(node), *inputs),
    ops.Sigmoid: lambda node, current, x: sigmoid(x),
    ops.SiLU: lambda node, current, x: silu(x),
    ops.GELU: lambda node, current, x: gelu(x),
    ops.Add: lambda node, current, left, right: left + right,
    ops.Multiply: lambda node, current, left, right: left * right,
    ops.Scale: lambda node, current, x: x * node.factor,
    ops.ScaleColumns: lambda node, current, x: x * node.factors,
    ops.ScaleByPosition: scale_by_position,
    ops.Softcap: lambda node, current, x: node.cap * np.tanh(x / node.cap),
    ops.Concat: lambda node, current, left, right: np.hstack([left, right]),
    ops.PreviousRow: lambda node, current, x: np.vstack([np.zeros_like(x[:1]), x[:-1]]),
    ops.SoftmaxRouter: lambda node, current, logits: softmax_router(node, logits),
    ops.SigmoidRouter: lambda node, current, logits: sigmoid_router(node, logits, current.values(node.bias)),
    ops.Experts: lambda node, current, x, routing: experts(
        node, x, routing, current.values, silu if node.activation == "silu" else gelu
    ),
    ops.SelectRows: lambda node, current, x: x[current.step.rows],
    ops.Argmax: lambda node, current, x: argmax(x),
}
