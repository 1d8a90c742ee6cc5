"""A model as operations: immutable, built once, and the same for any number of tokens."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TypeVar

from runtime_core.graph.ops import Node
from runtime_core.graph.weight import Weight

LOGITS = "logits"
ARGMAX = "argmax"

N = TypeVar("N", bound=Node)


class Graph:
    """The named outputs, and all the nodes behind them with each after its inputs."""

    def __init__(self, outputs: Mapping[str, Node]) -> None:
        self.outputs = MappingProxyType(dict(outputs))
        self.nodes = _in_order(outputs.values())
        if len({node.name for node in self.nodes}) < len(self.nodes):
            raise ValueError("node names must be unique")

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for node in self.nodes for weight in node.weights))

    def find(self, kind: type[N]) -> list[N]:
        return [node for node in self.nodes if isinstance(node, kind)]


def _in_order(outputs: Iterable[Node]) -> tuple[Node, ...]:
    # A loop, since a deep model would pass Python's recursion limit.
    ordered: dict[Node, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        missing = [node for node in pending[-1].inputs if node not in ordered]
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return tuple(ordered)
