"""What the routers and `Experts` compute."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Weight, ops

Array = NDArray[Any]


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


def experts(
    node: ops.Experts,
    x: Array,
    routing: Array,
    values: Callable[[Weight], Array],
    activation: Callable[[Array], Array],
) -> Array:
    chosen = routing != 0
    chosen &= chosen.cumsum(axis=1) <= node.active
    result = np.zeros_like(x)
    for expert in np.flatnonzero(chosen.any(axis=0)):
        rows = chosen[:, expert]
        hidden = activation(x[rows] @ values(node.gate[expert]).T) * (x[rows] @ values(node.up[expert]).T)
        result[rows] += routing[rows, expert, None] * (hidden @ values(node.down[expert]).T)
    return result


def _best(scores: Array, count: int) -> NDArray[np.bool_]:
    """Mark each row's `count` highest scores."""
    marks = np.zeros(scores.shape, np.bool_)
    np.put_along_axis(marks, np.argsort(-scores, axis=1, kind="stable")[:, :count], True, axis=1)
    return marks


def _spoil(weights: Array, logits: Array) -> Array:
    """Make a row NaN if any of its logits is not finite. Otherwise the choice could hide a damaged router."""
    return np.where(np.isfinite(logits).all(axis=1, keepdims=True), weights, np.float32(np.nan))
