"""Lowers each operation to aclnn calls. A lowering function takes its node, the plan and its inputs' tensors.

Matrix products, and so most values, are in 16 bits. Additions and scalings are in float32, so that the residual stream
cannot overflow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from runtime_core.graph import WEIGHT_TYPES, Graph, Node, ops
from runtime_core_cann.ascendcl.tensor import F32, INT32, Scalar, Tensor
from runtime_core_cann.lowering import attention
from runtime_core_cann.lowering.layout import Layout
from runtime_core_cann.lowering.padded_step import Array, PaddedStep
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.weights import GROUP_SIZE, Piece, Weights, stays_on_host

_ONE = Scalar(1)
_KEEP_DTYPE = 0
_TANH_FORM = 1


def supports(node: Node) -> bool:
    if type(node) not in _OPERATIONS or any(weight.type.name not in WEIGHT_TYPES for weight in node.weights):
        return False
    if isinstance(node, ops.RoPE):
        return attention.can_rotate(node)
    return not isinstance(node, ops.Attention) or attention.can_attend(node)


def lower(graph: Graph, weights: Weights, layout: Layout, blocks: int, window_blocks: int) -> Plan:
    """Build the plan for steps of one layout. It has only the nodes that the KV writes and the wanted outputs need."""
    outputs = {name: graph.outputs[name] for name in layout.outputs if layout.rows or not graph.outputs[name].selected}
    needed: set[Node] = {*outputs.values(), *graph.find(ops.KVWrite)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    plan = Plan(weights, layout, (blocks, window_blocks), graph.windows)
    values: dict[Node, Any] = {}
    for node in graph.nodes:
        if node in needed:
            values[node] = _OPERATIONS[type(node)](node, plan, *(values[source] for source in node.inputs))
    for name, node in outputs.items():
        plan.outputs[name] = values[node] if isinstance(node, ops.Argmax) else (plan.cast(values[node], F32),)
    plan.place()
    return plan


def _embed(node: ops.Embed, plan: Plan) -> Tensor:
    if stays_on_host(node.table):
        return _from_host(node, plan, lambda padded: node.table.to_float(padded.step.tokens))
    tokens = plan.feed("tokens", lambda padded: padded.spread(padded.step.tokens), INT32, plan.layout.tokens)
    return _gather_rows(plan, plan.weights.dense[node.table, plan.half], tokens)


def _from_host(node: Node, plan: Plan, rows: Callable[[PaddedStep], Array]) -> Tensor:
    """A feed for the node's value, whose rows `rows` computes on the host."""
    pad = PaddedStep.kept if node.selected else PaddedStep.spread
    return plan.feed(node, lambda padded: pad(padded, rows(padded)), F32, *plan.shape_of(node))


def _previous_row(node: ops.PreviousRow, plan: Plan, x: Tensor) -> Tensor:
    """Lower `PreviousRow` as a gather. A plain shift would be wrong where padding lies between two sequences."""
    rows = plan.feed("previous", lambda padded: padded.spread(np.roll(padded.places, 1)), INT32, plan.layout.tokens)
    zeros = plan.feed((node, "zeros"), lambda _: np.zeros(node.width, np.float32), x.dtype, 1, node.width)
    result = _gather_rows(plan, x, rows)
    plan.call("InplaceCopy", result.narrow(0, 0, 1), zeros)
    return result


def _select_rows(node: ops.SelectRows, plan: Plan, x: Tensor) -> Tensor:
    rows = plan.feed("rows", lambda padded: padded.kept(padded.places[padded.step.rows]), INT32, plan.layout.rows)
    return _gather_rows(plan, x, rows)


def _gather_rows(plan: Plan, table: Tensor, rows: Tensor) -> Tensor:
    result = plan.new(table.dtype, rows.shape[0], table.shape[1])
    plan.call("IndexSelect", table, 0, rows, result)
    return result


def _linear(node: ops.Linear, plan: Plan, x: Tensor) -> Tensor:
    x = plan.cast(x, plan.half)
    if pieces := plan.weights.pieces.get(node.weight):
        product = _concat_columns(plan, [_quantised_product(plan, x, piece) for piece in pieces])
    else:
        product = plan.new(plan.half, *plan.shape_of(node))
        plan.call("Matmul", x, plan.weights.dense[node.weight, plan.half].transposed, product, _KEEP_DTYPE)
    return product if node.bias is None else plan.apply("Add", product, plan.weights.dense[node.bias, plan.half], _ONE)


def _quantised_product(plan: Plan, x: Tensor, piece: Piece) -> Tensor:
    product = plan.new(plan.half, x.shape[0], piece.codes.shape[0])
    weight = piece.codes.transposed, piece.scales.transposed
    plan.call("WeightQuantBatchMatmulV2", x, *weight, None, None, None, None, GROUP_SIZE, product)
    return product


def _concat_columns(plan: Plan, parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    joined = plan.new(parts[0].dtype, parts[0].shape[0], sum(part.shape[1] for part in parts))
    start = 0
    for part in parts:
        plan.call("InplaceCopy", joined.narrow(1, start, part.shape[1]), part)
        start += part.shape[1]
    return joined


def _rms_norm(node: ops.RMSNorm, plan: Plan, x: Tensor) -> Tensor:
    runs = x.reshape(-1, node.gain.columns)
    gain = plan.weights.dense[node.gain, F32].reshape(-1)
    result = plan.new(x.dtype, *runs.shape)
    plan.call("RmsNorm", runs, gain, node.epsilon, result, plan.new(F32, runs.shape[0], 1))
    return result.reshape(*x.shape)


def _same_dtype(plan: Plan, left: Tensor, right: Tensor) -> list[Tensor]:
    return [left, right] if left.dtype is right.dtype else [plan.cast(left, F32), plan.cast(right, F32)]


def _scale(plan: Plan, x: Tensor, factor: float) -> Tensor:
    return plan.apply("Muls", plan.cast(x, F32), Scalar(factor))


def _argmax(node: ops.Argmax, plan: Plan, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's argmax and its sum. The host tells from the sum whether the row is finite."""
    best = plan.new(INT32, x.shape[0])
    sums = plan.new(F32, x.shape[0])
    plan.call("ArgMax", x, 1, False, best)
    plan.call("ReduceSum", plan.cast(x, F32), (1,), False, F32.code, sums)
    return best, sums


_OPERATIONS: dict[type[Node], Callable[..., Any]] = {
    ops.Embed: _embed,
    ops.Input: lambda node, plan: _from_host(node, plan, lambda padded: padded.step.inputs[node.name]),
    ops.Linear: _linear,
    ops.RMSNorm: _rms_norm,
    ops.RoPE: attention.rope,
    ops.KVWrite: attention.kv_write,
    ops.Attention: attention.attention,
    ops.SiLU: lambda node, plan, x: plan.apply("Silu", x),
    ops.GELU: lambda node, plan, x: plan.apply("GeluV2", x, _TANH_FORM),
    ops.Add: lambda node, plan, left, right: plan.apply("Add", plan.cast(left, F32), right, _ONE),
    ops.Multiply: lambda node, plan, left, right: plan.apply("Mul", *_same_dtype(plan, left, right)),
    ops.Scale: lambda node, plan, x: _scale(plan, x, node.factor),
    ops.Softcap: lambda node, plan, x: _scale(plan, plan.apply("Tanh", _scale(plan, x, 1 / node.cap)), node.cap),
    ops.Concat: lambda node, plan, left, right: _concat_columns(plan, _same_dtype(plan, left, right)),
    ops.PreviousRow: _previous_row,
    ops.SelectRows: _select_rows,
    ops.Argmax: _argmax,
}
