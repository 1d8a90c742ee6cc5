"""Lowers `GatedDelta` and `Mamba2`, whose update is the delta rule's without its correction.

Huawei's aclnnRecurrentGatedDeltaRule keeps the state in BF16, writes one for every token, and takes at most eight
tokens of a sequence. The rule is therefore built from float32 products.
"""

from itertools import accumulate

import numpy as np

from runtime_core.graph import Weight, ops
from runtime_core_cann.ascendcl.tensor import F32, Tensor
from runtime_core_cann.lowering.delta_rule import Inputs
from runtime_core_cann.lowering.history import History
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.scan import scan
from runtime_core_cann.lowering.weights import constant


def gated_delta(node: ops.GatedDelta, plan: Plan, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    key_width = node.key_heads * node.key_size
    q, k, v = _split(qkv, [key_width, key_width, node.width])
    history = History(node, plan.target.tentative)
    k, v, a, b = _with_replayed(plan, history, [k, v, a, b])
    inputs = Inputs(
        q=_unit_heads(node, plan, q, node.key_size**-0.5),
        k=_unit_heads(node, plan, k, 1),
        v=plan.cast(v, F32).reshape(-1, node.value_size),
        log_decay=plan.mul(_negated_softplus(plan, a, node.bias), constant(-node.rate.to_float())).reshape(-1, 1),
        beta=plan.apply("Sigmoid", plan.cast(b, F32)).reshape(-1, 1),
    )
    return scan(node, plan, history, inputs, node.key_head_of)


def mamba2(node: ops.Mamba2, plan: Plan, xbc: Tensor, dt: Tensor) -> Tensor:
    group_width = node.groups * node.state_size
    own_x, b, c = _split(xbc, [node.width, group_width, group_width])
    history = History(node, plan.target.tentative)
    x, b, dt = _with_replayed(plan, history, [own_x, b, dt])
    steps = plan.scale(_negated_softplus(plan, dt, node.bias), -1)
    inputs = Inputs(
        q=plan.cast(c, F32).reshape(-1, node.state_size),
        k=plan.cast(b, F32).reshape(-1, node.state_size),
        v=plan.mul(plan.cast(x, F32).reshape(-1, node.head_size), steps.reshape(-1, 1)),
        log_decay=plan.mul(steps, constant(node.rate.to_float())).reshape(-1, 1),
        beta=None,
    )
    scanned = scan(node, plan, history, inputs, np.arange(node.heads) // (node.heads // node.groups))
    return plan.add(scanned, plan.mul(own_x, constant(node.skip.to_float().repeat(node.head_size))))


def _with_replayed(plan: Plan, history: History, parts: list[Tensor]) -> list[Tensor]:
    """The inputs that a slot keeps of tentative tokens, each with the slots' rows above its own."""
    if not history.slot_rows:
        return parts
    return _split(history.join(plan, plan.concat(parts, 1, F32)), [part.shape[1] for part in parts])


def _negated_softplus(plan: Plan, x: Tensor, bias: Weight) -> Tensor:
    """`-softplus(x + bias)` is `logsigmoid(-x - bias)`, and Huawei does not list aclnnSoftplus for the 950."""
    return plan.apply("LogSigmoid", plan.add(constant(-bias.to_float()), x, -1))


def _split(x: Tensor, widths: list[int]) -> list[Tensor]:
    return [x.narrow(1, end - width, width) for end, width in zip(accumulate(widths), widths, strict=True)]


def _unit_heads(node: ops.GatedDelta, plan: Plan, x: Tensor, length: float) -> Tensor:
    """Give each head that length, as a row of its own. RMSNorm takes a mean of squares where the rule takes a sum."""
    size = node.key_size
    return plan.normalise(plan.cast(x, F32), constant(np.full(size, length * size**-0.5)), 1e-6 / size)
