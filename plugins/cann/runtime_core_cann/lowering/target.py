"""The choices that a lowering makes once for a device and a model."""

import re
from collections.abc import Container
from typing import NamedTuple

from runtime_core.graph import Graph, Weight, ops
from runtime_core_cann.ascendcl.binding import Binding
from runtime_core_cann.ascendcl.tensor import BF16, F16, DType

ATTENTION_V2 = "FusedInferAttentionScoreV2"
ATTENTION_V5 = "FusedInferAttentionScoreV5"
_ASCEND_950 = re.compile(r"Ascend(950|910_95)")  # the second is its name in early toolkits


class Target(NamedTuple):
    """What the chip's operators take, and how the model is to be computed."""

    attention: str  # the operator's name
    groups_experts: bool  # whether the grouped product takes 4-bit weights with a scale for each group
    half: DType = F16  # the type of matrix products and KV
    tentative: int = 0  # as in `Limits`
    multiplied: Container[Weight] = ()  # the weights of the `Linear` nodes, among which a tied embedding table is

    @classmethod
    def of(cls, binding: Binding) -> "Target":
        """Huawei lists V5 attention only for the 950, and V2 only for earlier chips, until V5 replaces it there."""
        is_950 = bool(_ASCEND_950.match(binding.text("aclrtGetSocName") or ""))
        takes_v2 = not is_950 and binding.has_operator(ATTENTION_V2)
        return cls(attention=ATTENTION_V2 if takes_v2 else ATTENTION_V5, groups_experts=not is_950)

    def for_model(self, graph: Graph, precision: str, tentative: int) -> "Target":
        multiplied = {node.weight for node in graph.find(ops.Linear)}
        return self._replace(half=_half_type(graph, precision), tentative=tentative, multiplied=multiplied)


def _half_type(graph: Graph, precision: str) -> DType:
    """Choose the 16-bit type. `auto` takes BF16 if most of the weights are stored in it, or if F16 would overflow."""
    if precision != "auto":
        return BF16 if precision == "bf16" else F16
    in_bf16 = sum(weight.nbytes for weight in graph.weights if weight.type.name == "BF16")
    squares = graph.find(ops.SquaredReLUExperts)  # F16 holds no square of a value from 256 on
    return BF16 if 2 * in_bf16 > graph.nbytes or graph.overflows_float16 or squares else F16
