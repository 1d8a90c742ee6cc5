"""Routers and experts."""

from collections.abc import Callable
from typing import Any

from runtime_core.graph import Node, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering.builder import Builder, Place, Temporary


def _route(build: Builder, node: ops.SoftmaxRouter | ops.SigmoidRouter) -> None:
    router = structs.Router(experts=node.width, active=node.active, renormalise=node.renormalise)
    bias = None
    if isinstance(node, ops.SigmoidRouter):
        router.sigmoid = True
        router.groups = node.groups
        router.active_groups = node.active_groups
        bias = build.floats(node.bias)
    build.add(structs.ROUTE, node, x=node.logits, y=bias, out=node, router=router)


def _mix(build: Builder, node: ops.BaseExperts) -> None:
    """Add the operations that native/kernels/experts.h describes."""
    rows = build.limits.tokens * node.active
    router = structs.Router(experts=node.routing.width, active=node.active)
    places = Temporary((node, "places"), rows * structs.PLACE_BYTES)
    bands = Temporary((node, "bands"), (1 + rows) * structs.BAND_BYTES)
    *gates, up, down = _matrices(build, node)
    activation = _activation_fields(node)

    def prepare(kind: int, x: Place, matrix: structs.Matrix) -> Temporary:
        nbytes = build.settings.isa.prepared_bytes(matrix, rows)
        return build.add_stage(
            kind, node, nbytes, x=x, width=matrix.columns, matrix=matrix, router=router, places=places
        )

    def multiply(x: Place, matrix: structs.Matrix, **epilogue: object) -> Temporary:
        fields = {"x": x, "width": matrix.rows, "matrix": matrix, "bands": bands}
        return build.add_stage(structs.PRODUCT, node, 4 * rows * matrix.rows, **fields, **epilogue)

    build.add(structs.GROUP, node, x=node.routing, router=router, places=places, bands=bands)
    if not gates:
        hidden = multiply(prepare(structs.SCATTER, node.x, up), up, **activation)
    elif gates[0].type == up.type:
        hidden = multiply(prepare(structs.SCATTER, node.x, up), up, gate=gates[0], **activation)
    else:  # one product cannot read two types
        gated, hidden = (multiply(prepare(structs.SCATTER, node.x, matrix), matrix) for matrix in (*gates, up))
        width = node.active * node.hidden_width  # so that a row for each token covers all the grouped rows
        if isinstance(node, ops.Experts):  # whose function takes the gate alone
            build.add(structs.MAP, node, x=gated, y=gated, out=gated, width=width, **activation)
            activation = {"function": structs.MULTIPLY}
        build.add(structs.MAP, node, x=gated, y=hidden, out=hidden, width=width, **activation)
    results = multiply(prepare(structs.PREPARE_GROUPED, hidden, down), down)
    build.begin_stage()
    build.add(structs.COMBINE, node, x=results, out=node, router=router, places=places)


def _matrices(build: Builder, node: ops.BaseExperts) -> list[structs.Matrix]:
    matrices = [build.storage.experts(weights) for weights in node.projections]
    if isinstance(node, ops.ClampedExperts):
        for matrix, bias in zip(matrices, (node.gate_bias, node.up_bias, node.down_bias), strict=True):
            matrix.bias = build.floats(bias)
    return matrices


def _activation_fields(node: ops.BaseExperts) -> dict[str, object]:
    if isinstance(node, ops.ClampedExperts):
        return {"function": structs.CLAMPED_SWIGLU, "constant": node.steepness, "limit": node.limit}
    if isinstance(node, ops.Experts):
        return {"function": structs.SILU if node.activation == "silu" else structs.GELU}
    return {"function": structs.SQUARED_RELU}


LOWERINGS: dict[type[Node], Callable[[Builder, Any], None]] = {
    ops.SoftmaxRouter: _route,
    ops.SigmoidRouter: _route,
    ops.Experts: _mix,
    ops.ClampedExperts: _mix,
    ops.SquaredReLUExperts: _mix,
}
