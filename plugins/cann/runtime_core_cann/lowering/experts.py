"""Lowers experts to grouped products.

Each token makes a pair with each of its experts, and the pairs are sorted by expert. The grouped product reads from
device memory where each expert's pairs end, so one captured graph serves every choice of experts.
"""

import numpy as np

from runtime_core.graph import Weight, ops
from runtime_core_cann.ascendcl.tensor import F32, INT32, INT64, Scalar, Tensor
from runtime_core_cann.lowering import weights
from runtime_core_cann.lowering.plan import Plan

_MOST_GROUPS = 1024
_ONE_RESULT, _BY_ROWS, _ENDS, _NO_ACTIVATION = 3, 0, 0, 0  # splitItem, groupType, groupListType and actType
_GELU_FORMS = {"erf": 0, "gelu": 1}  # exact, and in its tanh approximation


def can_group(node: ops.BaseExperts) -> bool:
    return len(node.up) <= _MOST_GROUPS and max(node.width, node.hidden_width) <= weights.LARGEST_SIDE


def activate(plan: Plan, x: Tensor, activation: str) -> Tensor:
    return plan.apply("Silu", x) if activation == "silu" else plan.apply("GeluV2", x, _GELU_FORMS[activation])


def experts(node: ops.BaseExperts, plan: Plan, x: Tensor, routing: Tensor) -> Tensor:
    tokens, count = routing.shape
    routing = plan.cast(routing, F32)
    # Indexes are sorted and compared as float32, which holds them exactly and which the vector cores take.
    _, chosen_first = plan.sort(plan.apply("NeScalar", routing, Scalar(0)), descending=True)
    ids = plan.cast(chosen_first.narrow(1, 0, node.active), F32)
    sorted_ids, order = plan.sort(ids.reshape(-1))
    before_next = plan.broadcast("LtTensor", ids.reshape(1, -1), weights.constant(np.arange(1, count + 1)[:, None]))
    ends = plan.cast(plan.sum(before_next, 1), INT64).reshape(-1)

    token_of_pair = plan.fixed(np.arange(tokens).repeat(node.active), INT32)
    rows = plan.take(plan.cast(x, plan.half), plan.take(token_of_pair, order))
    by_expert = _results(node, plan, rows, sorted_ids, ends)
    by_token = plan.new(by_expert.dtype, *by_expert.shape)
    plan.call("InplaceIndexCopy", by_token, 0, order, by_expert)

    places = plan.cast(plan.add(ids, plan.fixed(np.arange(tokens)[:, None]), count), INT32)
    shares = plan.take(routing.reshape(-1), places.reshape(-1))
    weighted = plan.mul(by_token.reshape(tokens, node.active, -1), shares.reshape(tokens, node.active, 1))
    return plan.sum(weighted, 1).reshape(tokens, -1)


def _results(node: ops.BaseExperts, plan: Plan, rows: Tensor, ids: Tensor, ends: Tensor) -> Tensor:
    """The expert's result for each pair, whose rows and experts' ids are given in sorted order."""

    def project(x: Tensor, matrices: tuple[Weight, ...], bias: Weight | None = None) -> Tensor:
        product = _grouped_product(plan, plan.cast(x, plan.half), matrices, ends)
        return plan.add(product, plan.take(weights.dense(bias, F32), plan.cast(ids, INT32))) if bias else product

    if isinstance(node, ops.Experts):
        gate = activate(plan, project(rows, node.gate), node.activation)
        return project(plan.mul(gate, project(rows, node.up)), node.down)
    if isinstance(node, ops.ClampedExperts):
        gate = plan.clamp(project(rows, node.gate, node.gate_bias), high=node.limit)
        up = plan.clamp(project(rows, node.up, node.up_bias), -node.limit, node.limit)
        active = plan.mul(gate, plan.apply("Sigmoid", plan.scale(gate, node.steepness)))
        return project(plan.mul(active, plan.add(up, weights.constant(1))), node.down, node.down_bias)
    positive = plan.clamp(project(rows, node.up), low=0)
    return project(plan.mul(positive, positive), node.down)


def _grouped_product(plan: Plan, x: Tensor, matrices: tuple[Weight, ...], ends: Tensor) -> Tensor:
    """Of the quantised types only Q4_0 stays so, since 8-bit codes may have only one scale for a whole row."""
    first = matrices[0]
    if first.type.name == "Q4_0" and plan.target.groups_experts and first.rows % 2 == 0:
        stack, scales = weights.quantised(matrices, range(first.rows), plan.half)
        unpacking = [[scales], [weights.zeros(plan.half, *scales.shape)]]  # the operator demands offsets
    else:
        stack, unpacking = weights.stacked(matrices, plan.half).transposed, []
    product = plan.new(plan.half, x.shape[0], first.rows)
    plan.call(
        "GroupedMatmulV5",
        *([x], [stack], None, None, None, *(unpacking or (None, None)), None, ends, None, None, None),
        *(_ONE_RESULT, _BY_ROWS, _ENDS, _NO_ACTIVATION, None, [product], None, None),
    )
    return product
