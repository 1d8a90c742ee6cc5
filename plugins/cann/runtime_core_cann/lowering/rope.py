"""Lowers the rotations. For `RoPE`, the host uploads only the positions."""

import numpy as np

from runtime_core.graph import ops
from runtime_core_cann.ascendcl.tensor import F32, Tensor
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.weights import constant

_ROTATE_HALVES = 0


def can_rotate(node: ops.RoPE | ops.Rotary) -> bool:
    return node.head_size < 896 and node.width // node.head_size < 1000 and not node.selected


def rope(node: ops.RoPE, plan: Plan, x: Tensor) -> Tensor:
    key = "rope", node.frequencies.tobytes()
    if key not in plan.shared:
        plan.shared[key] = _tables(node, plan)
    return _rotated(plan, x, *plan.shared[key])


def rotary(node: ops.Rotary, plan: Plan, x: Tensor, turns: Tensor) -> Tensor:
    key = "rotary", node.turns
    if key not in plan.shared:
        half = node.head_size // 2
        waves = (plan.concat([turns.narrow(1, start, half)] * 2, 1, plan.half) for start in (0, half))
        plan.shared[key] = tuple(wave.reshape(1, -1, 1, node.head_size) for wave in waves)
    return _rotated(plan, x, *plan.shared[key])


def _rotated(plan: Plan, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    heads = plan.cast(x, plan.half).reshape(1, plan.layout.tokens, -1, cosines.shape[-1])
    return plan.apply("RotaryPositionEmbedding", heads, cosines, sines, _ROTATE_HALVES).reshape(*x.shape)


def _tables(node: ops.RoPE, plan: Plan) -> tuple[Tensor, Tensor]:
    """The step's cosines and sines. The angles are float32, since 16 bits cannot hold a large one."""
    positions = plan.feed("positions", lambda step: step.spread(step.step.positions), F32, 1, plan.layout.tokens, 1, 1)
    angles = plan.mul(positions, constant(np.tile(node.frequencies, 2)))
    # Huawei does not list aclnnCos for the 950. Halving an angle is exact, and adding a quarter turn would not be.
    half_sines = plan.apply("Sin", plan.scale(angles, 0.5))
    cosines = plan.add(constant(1), plan.mul(half_sines, half_sines), -2)
    return plan.cast(cosines, plan.half), plan.cast(plan.apply("Sin", angles), plan.half)
