"""Lowers the routers, in float32.

They sort, because a stable sort breaks ties as the operations demand, and Huawei promises no order for its top-k.
"""

from runtime_core.graph import ops
from runtime_core_cann.ascendcl.tensor import F32, Tensor
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.weights import constant, dense

_BARRED = -1e30  # added to the scores of a group that may not be chosen from


def softmax_router(node: ops.SoftmaxRouter, plan: Plan, logits: Tensor) -> Tensor:
    logits = plan.cast(logits, F32)
    return _routing(node, plan, logits, plan.apply("Softmax", logits, 1), scores=logits)


def sigmoid_router(node: ops.SigmoidRouter, plan: Plan, logits: Tensor) -> Tensor:
    logits = plan.cast(logits, F32)
    sigmoids = plan.apply("Sigmoid", logits)
    scores = plan.add(sigmoids, dense(node.bias, F32))
    if node.active_groups < node.groups:
        groups = scores.reshape(logits.shape[0], node.groups, -1)
        ordered, _ = plan.sort(groups, descending=True)
        totals = plan.sum(ordered.narrow(2, 0, min(2, groups.shape[2])), 2).reshape(-1, node.groups)
        closed = plan.add(constant(1), _best(plan, totals, node.active_groups), -1)
        scores = plan.add(groups, closed.reshape(-1, node.groups, 1), _BARRED).reshape(*logits.shape)
    return _routing(node, plan, logits, sigmoids, scores=scores)


def _routing(
    node: ops.SoftmaxRouter | ops.SigmoidRouter, plan: Plan, logits: Tensor, shares: Tensor, *, scores: Tensor
) -> Tensor:
    chosen = plan.mul(shares, _best(plan, scores, node.active))
    if node.renormalise:
        total = plan.sum(chosen, 1)
        divisor = plan.add(total, constant(1e-20)) if isinstance(node, ops.SigmoidRouter) else total
        chosen = plan.broadcast("Div", chosen, divisor)
    return plan.add(chosen, plan.sum(plan.scale(logits, 0), 1))  # zero, or NaN if a logit is not finite


def _best(plan: Plan, scores: Tensor, count: int) -> Tensor:
    """One at each row's `count` highest scores, and zero elsewhere."""
    _, order = plan.sort(scores, descending=True)
    _, ranks = plan.sort(plan.cast(order, F32))
    return plan.broadcast("LtTensor", plan.cast(ranks, F32), constant(count))
