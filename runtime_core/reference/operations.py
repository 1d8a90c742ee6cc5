"""What each operation computes. Each function takes its node, the pass, and the values of the node's inputs."""

import math
from collections.abc import Callable

import numpy as np

from runtime_core.backend import argmax
from runtime_core.graph import Node, ops
from runtime_core.reference.attention import attention, kv_write, latent_attention, rope, rotary
from runtime_core.reference.current import Array, Pass
from runtime_core.reference.experts import (
    clamped_experts,
    gated_experts,
    sigmoid_router,
    softmax_router,
    squared_relu_experts,
)
from runtime_core.reference.recurrent import causal_conv, gated_delta, mamba2, sigmoid


def linear(node: ops.Linear, current: Pass, x: Array) -> Array:
    product = x @ current.values(node.weight).T
    return product if node.bias is None else product + current.values(node.bias)


def lora(node: ops.LoRA, current: Pass, base: Array, x: Array, scales: Array) -> Array:
    return np.asarray(base + (x @ current.values(node.down).T * scales) @ current.values(node.up).T)


def rms_norm(node: ops.RMSNorm, current: Pass, x: Array) -> Array:
    runs = x.reshape(-1, node.gain.columns)
    runs = runs / np.sqrt((runs * runs).sum(axis=1, keepdims=True) / runs.shape[1] + node.epsilon)
    return np.reshape(runs * current.values(node.gain), x.shape)


def layer_norm(node: ops.LayerNorm, current: Pass, x: Array) -> Array:
    centred = x - x.mean(axis=1, keepdims=True)
    normed = centred / np.sqrt((centred * centred).mean(axis=1, keepdims=True) + node.epsilon)
    return np.asarray(normed * current.values(node.gain) + current.values(node.bias))


def scale_by_position(node: ops.ScaleByPosition, current: Pass, x: Array) -> Array:
    positions = current.step.positions
    return x * node.factors(positions[current.step.rows] if node.selected else positions)


def silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))  # type: ignore[no-any-return]


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))  # type: ignore[no-any-return]


def erf_gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * np.vectorize(math.erfc, [np.float32])(-x * 0.5**0.5))


OPERATIONS: dict[type[Node], Callable[..., Array]] = {
    ops.Embed: lambda node, current: node.table.to_float(current.step.tokens),
    ops.Input: lambda node, current: current.step.inputs[node.name],
    ops.Linear: linear,
    ops.LoRA: lora,
    ops.RMSNorm: rms_norm,
    ops.LayerNorm: layer_norm,
    ops.RoPE: rope,
    ops.Rotary: rotary,
    ops.KVWrite: kv_write,
    ops.Attention: attention,
    ops.SinkAttention: attention,
    ops.SpanAttention: attention,
    ops.LatentAttention: latent_attention,
    ops.CausalConv: lambda node, current, x: causal_conv(node, current.step, current.states(node), x),
    ops.GatedDelta: lambda node, current, *inputs: gated_delta(node, current.step, current.states(node), *inputs),
    ops.Mamba2: lambda node, current, *inputs: mamba2(node, current.step, current.states(node), *inputs),
    ops.Sigmoid: lambda node, current, x: sigmoid(x),
    ops.SiLU: lambda node, current, x: silu(x),
    ops.GELU: lambda node, current, x: gelu(x),
    ops.ErfGELU: lambda node, current, x: erf_gelu(x),
    ops.ReLU: lambda node, current, x: np.maximum(x, 0),
    ops.Clamp: lambda node, current, x: x.clip(node.low, node.high),
    ops.AddColumns: lambda node, current, x: x + node.terms,
    ops.Add: lambda node, current, left, right: left + right,
    ops.Multiply: lambda node, current, left, right: left * right,
    ops.Scale: lambda node, current, x: x * node.factor,
    ops.ScaleColumns: lambda node, current, x: x * node.factors,
    ops.ScaleByPosition: scale_by_position,
    ops.Softcap: lambda node, current, x: node.cap * np.tanh(x / node.cap),
    ops.Concat: lambda node, current, left, right: np.hstack([left, right]),
    ops.GatherColumns: lambda node, current, x: x.take(node.columns, axis=1),
    ops.PreviousRow: lambda node, current, x: np.vstack([np.zeros_like(x[:1]), x[:-1]]),
    ops.SoftmaxRouter: lambda node, current, logits: softmax_router(node, logits),
    ops.SigmoidRouter: lambda node, current, logits: sigmoid_router(node, logits, current.values(node.bias)),
    ops.Experts: lambda node, current, x, routing: gated_experts(
        node, x, routing, current.values, silu if node.activation == "silu" else gelu
    ),
    ops.ClampedExperts: lambda node, current, x, routing: clamped_experts(node, x, routing, current.values),
    ops.SquaredReLUExperts: lambda node, current, x, routing: squared_relu_experts(node, x, routing, current.values),
    ops.SelectRows: lambda node, current, x: x[current.step.rows],
    ops.Argmax: lambda node, current, x: argmax(x),
}
