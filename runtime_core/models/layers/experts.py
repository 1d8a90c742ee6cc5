"""The experts that a router chooses from, read from each of the layouts that files have."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from runtime_core.graph import Node, Weight, ops
from runtime_core.graph.derived import float_weight
from runtime_core.graph.rearranged import FromColumns
from runtime_core.models.layers.builder import NodeBuilder
from runtime_core.models.layers.mlp import Activation
from runtime_core.models.tensors import Tensors, reorder_outputs, split_outputs, unstack

Matrices = tuple[Weight, ...]  # one for each expert


@dataclass(frozen=True, kw_only=True)
class RoutedExperts:
    count: int
    active: int
    hidden_width: int  # of one expert
    activation: Activation

    def apply(self, build: NodeBuilder, name: str, x: Node, routing: Node) -> Node:
        def read(part: str, rows: int, columns: int) -> Matrices:
            return _quantised(build, self._read(build.tensors, name, part, rows, columns))

        if self.activation == "relu2":
            up, down = read("up_proj", self.hidden_width, x.width), read("down_proj", x.width, self.hidden_width)
            return ops.SquaredReLUExperts(name=name, x=x, routing=routing, active=self.active, up=up, down=down)
        gate, up = self._read_gate_and_up(build.tensors, name, x.width)
        return ops.Experts(
            name=name,
            x=x,
            routing=routing,
            active=self.active,
            gate=_quantised(build, gate),
            up=_quantised(build, up),
            down=read("down_proj", x.width, self.hidden_width),
            activation=self.activation,
        )

    def _read_gate_and_up(self, tensors: Tensors, name: str, columns: int) -> tuple[Matrices, Matrices]:
        rows = self.hidden_width
        if f"{name}.gate_up_proj" not in tensors:
            gate, up = (self._read(tensors, name, part, rows, columns) for part in ("gate_proj", "up_proj"))
        else:
            fused = self._read(tensors, name, "gate_up_proj", 2 * rows, columns)
            gate, up = zip(*(split_outputs(matrix, [rows, rows]) for matrix in fused), strict=True)
        return gate, up

    def _read(self, tensors: Tensors, name: str, part: str, rows: int, columns: int) -> Matrices:
        """Read one projection of every expert, from a tensor for each expert or from one that stacks them all."""
        one_by_one = [f"{name}.{expert}.{part}.weight" for expert in range(self.count)]
        if f"{name}.{part}" not in tensors and any(each in tensors for each in one_by_one):
            return tensors.take_alike(one_by_one, rows, columns)
        return unstack(tensors.take(f"{name}.{part}", self.count, rows, columns))


@dataclass(frozen=True, kw_only=True)
class ClampedExperts:
    """The experts of gpt-oss, whose projections have biases."""

    count: int
    active: int
    hidden_width: int
    limit: float
    steepness: float

    def apply(self, build: NodeBuilder, name: str, x: Node, routing: Node) -> Node:
        read = partial(self._read, build)
        if build.family.fused_projections:
            gate, up = read(f"{name}.gate_up_proj", self.hidden_width, x.width, parts=2)
        else:
            [gate], [up] = (read(f"{name}.{part}_proj", self.hidden_width, x.width) for part in ("gate", "up"))
        [down] = read(f"{name}.down_proj", x.width, self.hidden_width)
        return ops.ClampedExperts(
            name=name,
            x=x,
            routing=routing,
            active=self.active,
            gate=gate[0],
            up=up[0],
            down=down[0],
            gate_bias=gate[1],
            up_bias=up[1],
            down_bias=down[1],
            limit=self.limit,
            steepness=self.steepness,
        )

    def _read(
        self, build: NodeBuilder, name: str, rows: int, columns: int, parts: int = 1
    ) -> list[tuple[Matrices, Weight]]:
        """Read the matrices and the biases of so many projections, whose outputs alternate in one tensor."""
        bias = build.tensors.take(f"{name}_bias", self.count, parts * rows)
        outputs = [np.arange(part, parts * rows, parts) for part in range(parts)]
        stored = build.tensors.peek(name)
        chosen: list[Matrices]
        if build.family.fused_projections and stored and not stored.type.bits:  # floats are [inputs, outputs] there
            whole = unstack(build.tensors.take(name, self.count, columns, parts * rows))
            chosen = [tuple(FromColumns.of(matrix, own) for matrix in whole) for own in outputs]
        else:
            whole = unstack(build.tensors.take(name, self.count, parts * rows, columns))
            chosen = [tuple(reorder_outputs(each, own) for each in whole) if parts > 1 else whole for own in outputs]
        biases = [float_weight(bias.name, bias.to_float()[:, own]) for own in outputs]
        return [(_quantised(build, matrices), own) for matrices, own in zip(chosen, biases, strict=True)]


def _quantised(build: NodeBuilder, matrices: Matrices) -> Matrices:
    return tuple(map(build.quantised, matrices))
