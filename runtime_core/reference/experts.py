"""What the routers and the experts compute."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Weight, ops
from runtime_core.reference.current import Array

Values = Callable[[Weight], Array]


def softmax_router(node: ops.SoftmaxRouter, logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights = powers * _best(logits, node.active)
    return _spoil(weights / (weights if node.renormalise else powers).sum(axis=1, keepdims=True), logits)


def sigmoid_router(node: ops.SigmoidRouter, logits: Array, bias: Array) -> Array:
    sigmoids = 1 / (1 + np.exp(-logits))
    scores = (sigmoids + bias).reshape(len(logits), node.groups, node.width // node.groups)
    open_groups = _best(np.sort(scores)[:, :, -2:].sum(axis=2), node.active_groups)
    scores = np.where(open_groups[:, :, None], scores, -np.inf).reshape(logits.shape)
    weights = sigmoids * _best(scores, node.active)
    if node.renormalise:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return _spoil(weights, logits)


def gated_experts(
    node: ops.Experts, x: Array, routing: Array, values: Values, activation: Callable[[Array], Array]
) -> Array:
    def expert(e: int, rows: Array) -> Array:
        hidden = activation(rows @ values(node.gate[e]).T) * (rows @ values(node.up[e]).T)
        return np.asarray(hidden @ values(node.down[e]).T)

    return _weighted_sum(node, x, routing, expert)


def clamped_experts(node: ops.ClampedExperts, x: Array, routing: Array, values: Values) -> Array:
    def expert(e: int, rows: Array) -> Array:
        gate = np.minimum(rows @ values(node.gate[e]).T + values(node.gate_bias)[e], node.limit)
        up = np.clip(rows @ values(node.up[e]).T + values(node.up_bias)[e], -node.limit, node.limit)
        hidden = (up + 1) * gate / (1 + np.exp(-node.steepness * gate))
        return np.asarray(hidden @ values(node.down[e]).T + values(node.down_bias)[e])

    return _weighted_sum(node, x, routing, expert)


def squared_relu_experts(node: ops.SquaredReLUExperts, x: Array, routing: Array, values: Values) -> Array:
    def expert(e: int, rows: Array) -> Array:
        return np.asarray(np.maximum(rows @ values(node.up[e]).T, 0) ** 2 @ values(node.down[e]).T)

    return _weighted_sum(node, x, routing, expert)


def _weighted_sum(node: ops.BaseExperts, x: Array, routing: Array, expert: Callable[[int, Array], Array]) -> Array:
    chosen = routing != 0
    chosen &= chosen.cumsum(axis=1) <= node.active
    result = np.zeros_like(x)
    for index in np.flatnonzero(chosen.any(axis=0)).tolist():
        rows = chosen[:, index]
        result[rows] += routing[rows, index, None] * expert(index, x[rows])
    return result


def _best(scores: Array, count: int) -> NDArray[np.bool_]:
    """Mark each row's `count` highest scores."""
    marks = np.zeros(scores.shape, np.bool_)
    np.put_along_axis(marks, np.argsort(-scores, axis=1, kind="stable")[:, :count], True, axis=1)
    return marks


def _spoil(weights: Array, logits: Array) -> Array:
    """Make a row NaN if any of its logits is not finite. Otherwise the choice could hide a damaged router."""
    return np.where(np.isfinite(logits).all(axis=1, keepdims=True), weights, np.float32(np.nan))
