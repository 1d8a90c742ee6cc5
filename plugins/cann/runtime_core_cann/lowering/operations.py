"""Lowers each operation to aclnn calls. A lowering function takes its node, the plan and its inputs' tensors.

Matrix products, and so most values, are in 16 bits. Additions and scalings are in float32, so that the residual stream
cannot overflow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from runtime_core.graph import WEIGHT_TYPES, Graph, Node, ops
from runtime_core_cann.ascendcl.aclnn import Call
from runtime_core_cann.ascendcl.tensor import F32, INT32, Tensor
from runtime_core_cann.lowering import attention, experts, history, matrices, recurrent, rope, routers
from runtime_core_cann.lowering.layout import BLOCK_SIZE, LEAST_EXTENT, Group, Layout
from runtime_core_cann.lowering.padded_step import PaddedStep
from runtime_core_cann.lowering.plan import Plan
from runtime_core_cann.lowering.target import Target
from runtime_core_cann.lowering.weights import Resident, constant, dense, zeros

# A step that is long enough to take every path that calls another operator or reads another weight.
_SAMPLE = Layout((Group(first_sequence=0, first_row=0, sequences=1, tokens=3, length=BLOCK_SIZE),), rows=3, outputs=())


def can_lower(node: Node) -> bool:
    if type(node) not in _OPERATIONS or any(weight.type.name not in WEIGHT_TYPES for weight in node.weights):
        return False
    return all(is_within(node) for kind, is_within in _LIMITS.items() if isinstance(node, kind))


def sample_calls(node: Node, target: Target) -> list[Call]:
    """Lower a node by itself, to learn which operators it calls and which forms of its weights they read."""
    plan = Plan(target, _SAMPLE, LEAST_EXTENT)
    _OPERATIONS[type(node)](node, plan, *(plan.new(F32, *plan.shape_of(source)) for source in node.inputs))
    return plan.calls


def residents(node: Node, target: Target) -> list[Resident]:
    memories = (tensor.memory for call in sample_calls(node, target) for tensor in call.tensors)
    return list(dict.fromkeys(memory for memory in memories if isinstance(memory, Resident)))


def lower(graph: Graph, target: Target, layout: Layout, extent: int) -> Plan:
    """Build the plan for steps of one layout. It has only the nodes that state and the wanted outputs need."""
    outputs = {name: graph.outputs[name] for name in layout.outputs if layout.rows or not graph.outputs[name].selected}
    needed: set[Node] = {*outputs.values(), *graph.find(ops.KVWrite), *graph.find(ops.Recurrent)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    plan = Plan(target, layout, extent, graph.windows)
    values: dict[Node, Any] = {}
    for node in graph.nodes:
        if node in needed:
            values[node] = _OPERATIONS[type(node)](node, plan, *(values[source] for source in node.inputs))
    for name, node in outputs.items():
        plan.outputs[name] = values[node] if isinstance(node, ops.Argmax) else (plan.cast(values[node], F32),)
    plan.place()
    return plan


def _input(node: ops.Input, plan: Plan) -> Tensor:
    pad = PaddedStep.kept if node.selected else PaddedStep.spread
    return plan.feed(node, lambda padded: pad(padded, padded.step.inputs[node.name]), F32, *plan.shape_of(node))


def _previous_row(node: ops.PreviousRow, plan: Plan, x: Tensor) -> Tensor:
    """Lower `PreviousRow` as a gather. A plain shift would be wrong where padding lies between two sequences."""
    rows = plan.feed("previous", lambda padded: padded.spread(np.roll(padded.places, 1)), INT32, plan.layout.tokens)
    result = plan.take(x, rows)
    plan.call("InplaceCopy", result.narrow(0, 0, 1), zeros(F32, 1, node.width))
    return result


def _select_rows(node: ops.SelectRows, plan: Plan, x: Tensor) -> Tensor:
    rows = plan.feed("rows", lambda padded: padded.kept(padded.places[padded.step.rows]), INT32, plan.layout.rows)
    return plan.take(x, rows)


def _rms_norm(node: ops.RMSNorm, plan: Plan, x: Tensor) -> Tensor:
    return plan.normalise(x, dense(node.gain, F32), node.epsilon).reshape(*x.shape)


def _layer_norm(node: ops.LayerNorm, plan: Plan, x: Tensor) -> Tensor:
    x = plan.cast(x, F32)
    centred = plan.add(x, plan.sum(x, 1), -1 / node.width)
    return plan.add(plan.normalise(centred, dense(node.gain, F32), node.epsilon), dense(node.bias, F32))


def _gather_columns(node: ops.GatherColumns, plan: Plan, x: Tensor) -> Tensor:
    result = plan.new(x.dtype, *plan.shape_of(node))
    plan.call("IndexSelect", x, 1, constant(node.columns, INT32), result)
    return result


def _argmax(node: ops.Argmax, plan: Plan, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's argmax and its sum. The host tells from the sum whether the row is finite."""
    best = plan.new(INT32, x.shape[0])
    plan.call("ArgMax", x, 1, False, best)
    return best, plan.sum(plan.cast(x, F32), 1).reshape(-1)


_OPERATIONS: dict[type[Node], Callable[..., Any]] = {
    ops.Embed: matrices.embed,
    ops.Input: _input,
    ops.Linear: matrices.linear,
    ops.RMSNorm: _rms_norm,
    ops.LayerNorm: _layer_norm,
    ops.RoPE: rope.rope,
    ops.Rotary: rope.rotary,
    ops.KVWrite: attention.kv_write,
    ops.Attention: attention.attention,
    ops.SinkAttention: attention.attention,
    ops.SpanAttention: attention.attention,
    ops.CausalConv: history.causal_conv,
    ops.GatedDelta: recurrent.gated_delta,
    ops.Mamba2: recurrent.mamba2,
    ops.Sigmoid: lambda node, plan, x: plan.apply("Sigmoid", x),
    ops.SiLU: lambda node, plan, x: experts.activate(plan, x, "silu"),
    ops.GELU: lambda node, plan, x: experts.activate(plan, x, "gelu"),
    ops.ErfGELU: lambda node, plan, x: experts.activate(plan, x, "erf"),
    ops.ReLU: lambda node, plan, x: plan.clamp(x, low=0),
    ops.Clamp: lambda node, plan, x: plan.clamp(x, node.low, node.high),
    ops.AddColumns: lambda node, plan, x: plan.add(x, constant(node.terms)),
    ops.ScaleColumns: lambda node, plan, x: plan.mul(x, constant(node.factors)),
    ops.GatherColumns: _gather_columns,
    ops.Add: lambda node, plan, left, right: plan.add(plan.cast(left, F32), right),
    ops.Multiply: lambda node, plan, left, right: plan.mul(left, right),
    ops.Scale: lambda node, plan, x: plan.scale(x, node.factor),
    ops.Softcap: lambda node, plan, x: plan.scale(plan.apply("Tanh", plan.scale(x, 1 / node.cap)), node.cap),
    ops.Concat: lambda node, plan, left, right: plan.concat([left, right], 1),
    ops.PreviousRow: _previous_row,
    ops.SoftmaxRouter: routers.softmax_router,
    ops.SigmoidRouter: routers.sigmoid_router,
    ops.Experts: experts.experts,
    ops.ClampedExperts: experts.experts,
    ops.SquaredReLUExperts: experts.experts,
    ops.SelectRows: _select_rows,
    ops.Argmax: _argmax,
}
_LIMITS: dict[type[Node], Callable[[Any], bool]] = {  # each holds for the subclasses too
    ops.RoPE: rope.can_rotate,
    ops.Rotary: rope.can_rotate,
    ops.BaseAttention: attention.can_attend,
    ops.BaseExperts: experts.can_group,
    ops.CausalConv: lambda node: node.taps.rows > 1,  # a single tap would have no state
}
