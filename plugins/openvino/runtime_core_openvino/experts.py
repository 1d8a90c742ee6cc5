"""Experts as products over pairs of a row and an expert that it chose, so that no other expert is computed.

The pairs are data, so one compiled model serves every choice of experts.
"""

from typing import Any

import numpy as np

from runtime_core.graph import Weight, ops
from runtime_core_openvino.activations import ACTIVATIONS, clamp
from runtime_core_openvino.vendor import op, scatter_nd_update
from runtime_core_openvino.weights import Products


def experts(node: ops.BaseExperts, x: Any, routing: Any, products: Products) -> Any:
    """`x` is [rows, 1, width], like the result, and `routing` is [rows, 1, experts]."""
    routing = op.reshape(routing, [-1, node.routing.width], False)
    pairs = op.non_zero(_chosen(routing, node.active), "i32")  # [2, pairs]
    rows, indices = op.gather(pairs, 0, 0), op.gather(pairs, 1, 0)
    weights = op.reshape(op.gather_nd(routing, op.transpose(pairs, [1, 0])), [-1, 1, 1], False)

    hidden = op.multiply(_hidden(node, op.gather(x, rows, 0), indices, products), weights)
    outputs = products.multiply_chosen(hidden, indices, node.down)
    if isinstance(node, ops.ClampedExperts):
        outputs = op.add(outputs, op.multiply(_biases(node.down_bias, indices), weights))
    return scatter_nd_update(op.broadcast(np.float32(0), op.shape_of(x)), op.unsqueeze(rows, 1), outputs, "sum")


def _hidden(node: ops.BaseExperts, x: Any, indices: Any, products: Products) -> Any:
    """The input of each pair's `down`."""
    if not isinstance(node, ops.Experts | ops.ClampedExperts):
        positive = clamp(products.multiply_chosen(x, indices, node.up), low=0)
        return op.multiply(positive, positive)
    if node.gate[0].type == node.up[0].type:
        gate, up = op.split(products.multiply_chosen(x, indices, node.gate, node.up), 2, 2).outputs()
    else:
        gate, up = (products.multiply_chosen(x, indices, matrices) for matrices in (node.gate, node.up))
    if isinstance(node, ops.Experts):
        return op.multiply(ACTIVATIONS[node.activation](gate), up)
    gate = clamp(op.add(gate, _biases(node.gate_bias, indices)), high=node.limit)
    up = clamp(op.add(up, _biases(node.up_bias, indices)), -node.limit, node.limit)
    return op.multiply(op.swish(gate, np.float32(node.steepness)), op.add(up, np.float32(1)))


def _biases(bias: Weight, indices: Any) -> Any:
    return op.gather(bias.to_float()[:, None], indices, 0)


def _chosen(routing: Any, active: int) -> Any:
    """Mark each row's first `active` experts whose routing is not zero."""
    routed = op.not_equal(routing, np.float32(0))
    return op.logical_and(routed, op.less_equal(op.cum_sum(op.convert(routed, np.int32), 1), np.int32(active)))
