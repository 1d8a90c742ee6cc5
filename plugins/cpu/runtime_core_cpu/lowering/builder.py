"""Collects a graph's native operations, before their values have addresses."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from runtime_core.backend import Limits
from runtime_core.graph import Graph, Node, Weight, ops
from runtime_core_cpu.settings import Settings
from runtime_core_cpu.storage import Storage


@dataclass(frozen=True)
class Temporary:
    """A region of scratch that belongs to no node: a prepared input, RoPE's angles or attention's partial sums."""

    name: Hashable
    nbytes: int


Place = Node | Temporary


class Builder:
    """The kernels index the buffers of the `caches`, and then those in `slot_bytes`."""

    def __init__(self, graph: Graph, limits: Limits, settings: Settings, storage: Storage) -> None:
        self.graph = graph
        self.limits = limits
        self.settings = settings
        self.storage = storage
        self.caches = [node for node in graph.nodes if isinstance(node, ops.KVWrite | ops.LatentAttention)]
        self.slot_bytes: dict[str, int] = {}
        self.angles: set[Temporary] = set()  # those of RoPE that an operation has already computed
        self.stages: list[list[dict[str, Any]]] = []  # for each stage, the fields of each of its operations

    def begin_stage(self) -> None:
        """The values of one stage never share scratch, so short stages let it be used again early."""
        self.stages.append([])

    def add(self, kind: int, like: Node, **fields: object) -> None:
        """Append an operation to the current stage. It has the rows and, by default, the width of the node `like`."""
        self.stages[-1].append({"kind": kind, "selected": like.selected, "width": like.width} | fields)

    def add_stage(self, kind: int, like: Node, nbytes: int, **fields: object) -> Temporary:
        """Add an operation that writes a new temporary, as a stage of its own."""
        self.begin_stage()
        out = Temporary(len(self.stages), nbytes)
        self.add(kind, like, out=out, **fields)
        return out

    def row_bytes(self, width: int) -> int:
        """The size of a row of floats for each token of the largest step."""
        return 4 * self.limits.tokens * width

    def floats(self, weight: Weight) -> int:
        """The address of a small weight's values."""
        return self.storage.constant(weight.to_float())
