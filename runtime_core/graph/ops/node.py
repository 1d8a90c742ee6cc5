"""The base of every operation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runtime_core.graph.nesting import walk
from runtime_core.graph.weight import Weight


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Node:
    """One operation in a graph. Its inputs are the fields that are nodes, and its name is unique in the graph."""

    name: str

    def __post_init__(self) -> None:
        _ = self.width, self.selected  # cached now, while the inputs' are known, so that asking later never recurses

    def __repr__(self) -> str:
        types = "".join(f", {weight.type.name}" for weight in self.weights)
        return f"{self.name} ({type(self).__name__}{types})"

    @property
    def inputs(self) -> tuple["Node", ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Node))

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Every weight that the node holds, in the order of its fields, even inside collections and other objects."""
        return tuple(value for value, _ in walk(vars(self).values(), stop_at=Node) if isinstance(value, Weight))

    def decompose(self) -> "Node | None":
        """Compute the same value from the same inputs with simpler nodes, for a device that lacks this operation.

        Returns the last of those nodes, which takes this node's name, or None if there is no simpler form.
        """
        return None

    def with_inputs(self, replacements: Mapping["Node", "Node"]) -> "Node":
        """This node with some of its inputs replaced. If none of them is, the node itself is returned."""
        inputs = {name: x for name, x in vars(self).items() if isinstance(x, Node)}
        changed: dict[str, Any] = {name: replacements[x] for name, x in inputs.items() if replacements.get(x, x) != x}
        return replace(self, **changed) if changed else self

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def selected(self) -> bool:
        """Whether the value has a row only for the tokens that `SelectRows` kept."""
        return any(source.selected for source in self.inputs)
