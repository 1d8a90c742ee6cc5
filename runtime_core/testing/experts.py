"""The graphs that check the routers and the experts."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import WEIGHT_TYPES, Node, Weight, ops
from runtime_core.reference.experts import sigmoid_router
from runtime_core.testing.tiny import VOCAB_SIZE, random_weight

_ROUTED = 24  # experts in a router's check


def experts(
    types: tuple[str, str, str] = ("F16", "F16", "F16"),
    *,
    count: int = 3,
    active: int = 2,
    width: int = 256,
    hidden_width: int = 256,
    activation: Literal["silu", "gelu"] = "silu",
) -> ops.Experts:
    """Experts whose gate, up and down have these types. The routing is a table, so that no router is needed."""
    random = np.random.default_rng(0)
    routing = np.zeros((VOCAB_SIZE, count))
    for token, row in enumerate(routing):
        chosen = random.choice(count, active - (token % 9 == 0), replace=False)  # a weight may have rounded to zero
        row[chosen] = random.uniform(0.2, 1, len(chosen))

    def matrices(name: str, type_name: str, rows: int, columns: int) -> tuple[Weight, ...]:
        spread = columns**-0.5
        return tuple(
            random_weight(f"{name} {e}", rows, columns, type_name=type_name, spread=spread) for e in range(count)
        )

    return ops.Experts(
        name="y",
        x=ops.Embed(name="x", table=random_weight("x", VOCAB_SIZE, width)),
        routing=_rows("routing", routing),
        active=active,
        gate=matrices("gate", types[0], hidden_width, width),
        up=matrices("up", types[1], hidden_width, width),
        down=matrices("down", types[2], width, hidden_width),
        activation=activation,
    )


def _clamped_experts(type_name: str = "F16") -> Node:
    """The limit is low enough to cut about a third of the values."""
    plain = experts((type_name,) * 3, count=7, active=3, width=96, hidden_width=160)
    shapes = {"gate_bias": plain.hidden_width, "up_bias": plain.hidden_width, "down_bias": plain.width}
    biases: dict[str, Any] = {
        name: random_weight(name, 7, size, type_name="F32", spread=0.5) for name, size in shapes.items()
    }
    return ops.ClampedExperts(**_shared_fields(plain), gate=plain.gate, **biases, limit=1.25, steepness=1.702)


def _squared_relu_experts(type_name: str = "F16") -> Node:
    return ops.SquaredReLUExperts(**_shared_fields(experts((type_name,) * 3, count=7, width=96, hidden_width=160)))


def _shared_fields(node: ops.Experts) -> dict[str, Any]:
    return {each.name: getattr(node, each.name) for each in fields(ops.BaseExperts)}


def _softmax_router(*, renormalise: bool) -> Node:
    """The logits are whole numbers, so that ties are exact and common."""
    logits = np.random.default_rng(0).integers(-4, 4, (VOCAB_SIZE, _ROUTED))
    return ops.SoftmaxRouter(name="y", logits=_rows("logits", logits), active=5, renormalise=renormalise)


@cache
def _sigmoid_router(*, renormalise: bool, groups: int = 1, active_groups: int = 1) -> Node:
    """The logits are only rows in which no near tie decides the choice, since devices may round those differently."""
    random = np.random.default_rng(0)
    bias = random_weight("bias", _ROUTED, type_name="F32", spread=0.3)
    logits = random.normal(0, 1.5, (3 * VOCAB_SIZE, _ROUTED)).astype(np.float16).astype(np.float32)
    make = partial(ops.SigmoidRouter, name="y", bias=bias, active=5, renormalise=renormalise)
    router = make(logits=_rows("logits", logits), groups=groups, active_groups=active_groups)
    shaken = (bias.to_float() + random.normal(0, 0.004, _ROUTED) for _ in range(20))
    choices = np.array([sigmoid_router(router, logits, each) > 0 for each in shaken])
    steady = (choices == choices[0]).all(axis=(0, 2))
    return router.with_inputs({router.logits: _rows("logits", logits[steady][:VOCAB_SIZE])})


def _rows(name: str, table: NDArray[Any]) -> Node:
    storage = table.astype(np.float16).tobytes()
    return ops.Embed(name=name, table=Weight(name=name, type=WEIGHT_TYPES["F16"], shape=table.shape, storage=storage))


EXPERT_OPERATIONS: dict[str, Callable[[], Node]] = {
    "SoftmaxRouter": partial(_softmax_router, renormalise=True),
    "SoftmaxRouter that does not renormalise": partial(_softmax_router, renormalise=False),
    "SigmoidRouter": partial(_sigmoid_router, renormalise=True),
    "SigmoidRouter with groups": partial(_sigmoid_router, renormalise=False, groups=4, active_groups=2),
    "Experts": partial(experts, count=20, active=4, width=64, hidden_width=96),
    "Experts that every token takes, with GELU": partial(
        experts, active=3, width=64, hidden_width=32, activation="gelu"
    ),
    "Experts with a single one": partial(experts, count=1, active=1, width=64, hidden_width=32),
    "Experts whose gate, up and down differ in type": partial(experts, ("Q4_K", "Q8_0", "Q6_K")),
    "ClampedExperts": _clamped_experts,
    "ClampedExperts in MXFP4": partial(_clamped_experts, "MXFP4"),
    "SquaredReLUExperts": _squared_relu_experts,
    "SquaredReLUExperts in Q8_0": partial(_squared_relu_experts, "Q8_0"),
}
