"""The routers of a mixture of experts. Logits and routing weights are [rows, 1, experts]."""

from typing import Any

import numpy as np

from runtime_core.graph import ops
from runtime_core_openvino.vendor import op


def softmax_router(node: ops.SoftmaxRouter, logits: Any) -> Any:
    weights = op.multiply(op.softmax(logits, 2), _best(logits, node.active, node.width))
    if node.renormalise:
        weights = op.divide(weights, op.reduce_sum(weights, [2], True))
    return _nan_unless_finite(weights, logits)


def sigmoid_router(node: ops.SigmoidRouter, logits: Any) -> Any:
    sigmoids = op.sigmoid(logits)
    scores = op.add(sigmoids, node.bias.to_float()[None])
    if node.active_groups < node.groups:
        scores = _in_best_groups(node, scores)
    weights = op.multiply(sigmoids, _best(scores, node.active, node.width))
    if node.renormalise:
        weights = op.divide(weights, op.add(op.reduce_sum(weights, [2], True), np.float32(1e-20)))
    return _nan_unless_finite(weights, logits)


def _in_best_groups(node: ops.SigmoidRouter, scores: Any) -> Any:
    """The scores, with minus infinity in the groups that may not be chosen from."""
    by_group = op.reshape(scores, [-1, node.groups, node.width // node.groups], False)
    sums = op.reduce_sum(op.topk(by_group, 2, 2, "max", "value").output(0), [2], False)
    best = _best(op.reshape(sums, [-1, 1, node.groups], False), node.active_groups, node.groups)
    is_open = op.greater(op.reshape(best, [-1, node.groups, 1], False), np.float32(0))
    return op.reshape(op.select(is_open, by_group, np.float32(-np.inf)), [-1, 1, node.width], False)


def _best(scores: Any, count: int, width: int) -> Any:
    """1 for each row's `count` highest scores, and 0 for the others. A tie goes to the lower index."""
    indices = op.topk(scores, count, 2, "max", "value", stable=True).output(1)
    return op.reduce_sum(op.one_hot(indices, width, np.float32(1), np.float32(0), 3), [2], False)


def _nan_unless_finite(weights: Any, logits: Any) -> Any:
    """Make a row NaN if any of its logits is not finite, since the choice could hide a damaged router."""
    return op.select(op.reduce_logical_and(op.is_finite(logits), [2], True), weights, np.float32(np.nan))
