"""The operations that have no inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.ops.node import Node
from runtime_core.graph.weight import Weight

RowsByPosition = Callable[[NDArray[np.int32]], NDArray[np.float32]]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Embed(Node):
    """The table's row for each token."""

    table: Weight

    @cached_property
    def width(self) -> int:
        return self.table.columns


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Input(Node):
    """`Step.inputs[name]`: rows that were computed elsewhere, such as on the device that has the earlier layers.

    If `from_positions` or `from_tokens` is set, the core computes the rows on the host. That makes no difference to a
    backend. Such inputs are shared by name, so two with one name must have the same rows.
    """

    columns: int
    only_selected_rows: bool = False
    from_positions: RowsByPosition | None = field(default=None, metadata={"digest": False})
    from_tokens: RowsByPosition | None = field(default=None, metadata={"digest": False})

    @cached_property
    def width(self) -> int:
        return self.columns

    @cached_property
    def selected(self) -> bool:
        return self.only_selected_rows


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Opaque(Node):
    """A whole model, from the step's tokens to its selected rows' logits. A plugin's `read_model` gives a subclass."""

    backend: str  # the name of the only backend that runs it
    vocab_size: int
    kv_width: int  # the numbers in one token's keys, over all layers

    @cached_property
    def width(self) -> int:
        return self.vocab_size

    @cached_property
    def selected(self) -> bool:
        return True


def host_rows(like: Node, label: str, values: RowsByPosition) -> Node:
    """Rows of a node's shape, which the host computes from the positions. `label` must identify the values."""
    width = like.width

    def rows(positions: NDArray[np.int32]) -> NDArray[np.float32]:
        filled = np.empty((len(positions), width), np.float32)
        filled[:] = values(positions)
        return filled

    name = f"{label}.{width}.{'selected' if like.selected else 'all'}"
    return Input(name=name, columns=width, only_selected_rows=like.selected, from_positions=rows)
