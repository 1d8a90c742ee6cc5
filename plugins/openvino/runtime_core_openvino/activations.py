"""The activations that both single nodes and experts need."""

from collections.abc import Callable
from typing import Any

import numpy as np

from runtime_core_openvino.vendor import op

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"silu": op.swish, "gelu": lambda x: op.gelu(x, "TANH")}


def clamp(x: Any, low: float | None = None, high: float | None = None) -> Any:
    """Bound `x`. OpenVINO's own Clamp and ReLU turn a NaN into a bound, which would hide a damaged weight."""
    if low is not None:
        x = op.select(op.less(x, np.float32(low)), np.float32(low), x)
    return x if high is None else op.select(op.less(np.float32(high), x), np.float32(high), x)
