"""The nodes that take each row by itself."""

from collections.abc import Callable
from typing import Any

import numpy as np

from runtime_core.graph import Node, ops
from runtime_core_cpu import structs
from runtime_core_cpu.lowering.builder import Builder, Temporary

FUNCTIONS: dict[type[Node], int] = {
    ops.SiLU: structs.SILU,
    ops.GELU: structs.GELU,
    ops.ErfGELU: structs.ERF_GELU,
    ops.ReLU: structs.RELU,
    ops.Sigmoid: structs.SIGMOID,
    ops.Add: structs.ADD,
    ops.Multiply: structs.MULTIPLY,
    ops.Scale: structs.SCALE,
    ops.Softcap: structs.SOFTCAP,
    ops.Clamp: structs.CLAMP,
}


def function_fields(node: Node) -> dict[str, object]:
    fields: dict[str, object] = {"function": FUNCTIONS[type(node)]}
    match node:
        case ops.Scale(factor=constant) | ops.Softcap(cap=constant):
            fields["constant"] = constant
        case ops.Clamp():
            fields |= {"constant": node.low, "limit": node.high}
    return fields


def norm_fields(build: Builder, node: ops.RMSNorm | ops.LayerNorm) -> dict[str, object]:
    bias = build.floats(node.bias) if isinstance(node, ops.LayerNorm) else None
    return {"y": build.floats(node.gain), "z": bias, "constant": node.epsilon}


def rotate(build: Builder, node: ops.RoPE, x: Node) -> None:
    frequencies = build.storage.constant(node.frequencies)
    angles = Temporary(("angles", frequencies, node.selected), build.row_bytes(node.head_size))
    if angles not in build.angles:
        build.angles.add(angles)
        build.add(structs.ANGLES, node, y=frequencies, out=angles, width=node.head_size)
    build.add(structs.ROTATE, node, x=x, y=angles, out=node, size=node.head_size)


def _map(build: Builder, node: Node) -> None:
    build.add(structs.MAP, node, x=node.inputs[0], y=node.inputs[-1], out=node, **function_fields(node))


def _map_columns(build: Builder, node: ops.AddColumns | ops.ScaleColumns) -> None:
    function, row = (structs.ADD, node.terms) if isinstance(node, ops.AddColumns) else (structs.MULTIPLY, node.factors)
    build.add(structs.MAP_COLUMNS, node, x=node.x, y=build.storage.constant(row), out=node, function=function)


def _normalise(build: Builder, node: ops.RMSNorm | ops.LayerNorm) -> None:
    kind = structs.NORM if isinstance(node, ops.RMSNorm) else structs.LAYER_NORM
    build.add(kind, node, x=node.x, out=node, size=node.gain.columns, **norm_fields(build, node))


def _gather(build: Builder, node: ops.GatherColumns) -> None:
    """Neighbouring columns are copied as one run."""
    edges = np.flatnonzero(np.diff(node.columns, prepend=-2) != 1)
    runs = np.column_stack([node.columns[edges], np.diff(edges, append=node.width)])
    build.add(structs.GATHER, node, x=node.x, out=node, size=node.x.width, runs=build.storage.constant(runs, np.int32))


def _embed(build: Builder, node: ops.Embed) -> None:
    build.add(structs.EMBED, node, matrix=build.storage.matrix(node.table), out=node)


def _rotate_by_turns(build: Builder, node: ops.Rotary) -> None:
    build.add(structs.ROTATE, node, x=node.x, y=node.turns, out=node, size=node.head_size)


def _join(build: Builder, node: ops.Concat) -> None:
    build.add(structs.JOIN, node, x=node.left, y=node.right, out=node, size=node.left.width)


LOWERINGS: dict[type[Node], Callable[[Builder, Any], None]] = {
    **dict.fromkeys(FUNCTIONS, _map),
    ops.AddColumns: _map_columns,
    ops.ScaleColumns: _map_columns,
    ops.RMSNorm: _normalise,
    ops.LayerNorm: _normalise,
    ops.Embed: _embed,
    ops.Rotary: _rotate_by_turns,
    ops.GatherColumns: _gather,
    ops.Concat: _join,
    ops.Input: lambda build, node: None,
    ops.RoPE: lambda build, node: rotate(build, node, node.x),
    ops.PreviousRow: lambda build, node: build.add(structs.SHIFT, node, x=node.x, out=node),
    ops.SelectRows: lambda build, node: build.add(structs.SELECT, node, x=node.x, out=node),
    ops.Argmax: lambda build, node: build.add(structs.ARGMAX, node.x, x=node.x, out=node),
}
