"""Adds adapters to a decoder's graph, and fills in their scales for each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from runtime_core.engine.batch_scheduler import Batch
from runtime_core.graph import WEIGHT_TYPES, Graph, Node, Step, Weight, ops
from runtime_core.graph.derived import Computed
from runtime_core.graph.quants import Bytes, Floats
from runtime_core.graph.weight import ALL_ROWS, Rows
from runtime_core.lora.matching import Update

Updates = Sequence[Mapping[str, Update]]  # for each adapter, those of the products that it changes, by name
_Ranks = tuple[int, ...]  # each adapter's in one product, or 0


def with_adapters(graph: Graph, updates: Updates) -> Graph:
    """The same decoder with a `LoRA` after each adapted product. Products with the same ranks share their scales."""
    inputs: dict[str, ops.Input] = {}

    def adapt(node: Node) -> Node:
        if not (isinstance(node, ops.Linear) and any(ranks := _ranks(updates, node.name))):
            return node
        name = _input_name(ranks, selected=node.selected)
        scales = ops.Input(name=name, columns=sum(ranks), only_selected_rows=node.selected)
        own = tuple(each[node.name] for each in updates if node.name in each)
        return ops.LoRA(
            name=f"{node.name}.lora",
            base=node,
            x=node.x,
            scales=inputs.setdefault(name, scales),
            down=_StackedDown.of(f"{node.name}.lora_A", (sum(ranks), node.x.width), own),
            up=_StackedUp.of(f"{node.name}.lora_B", (node.width, sum(ranks)), own),
        )

    return graph.rewritten(adapt)


class AdapterInputs:
    """Implements the engine's `StepInputs` for `with_adapters(graph, updates)`."""

    def __init__(self, graph: Graph, updates: Updates) -> None:
        kinds = {(_ranks(updates, node.name), node.selected) for node in graph.find(ops.Linear)}
        self._inputs = {_input_name(ranks, selected=only): (ranks, only) for ranks, only in kinds if any(ranks)}
        self._count = len(updates)

    def inputs(self, batch: Batch, step: Step) -> dict[str, Floats]:
        scales = np.zeros((len(step.tokens), self._count), np.float32)
        for (sequence, count), first in zip(batch, step.starts.tolist(), strict=False):
            if sequence.lora:
                scales[first : first + count] = sequence.lora
        return {
            name: (scales[step.rows] if selected else scales).repeat(ranks, axis=1)
            for name, (ranks, selected) in self._inputs.items()
        }

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        pass


def _ranks(updates: Updates, product: str) -> _Ranks:
    return tuple(each[product].rank if product in each else 0 for each in updates)


def _input_name(ranks: _Ranks, *, selected: bool) -> str:
    return f"lora_scales.{'_'.join(map(str, ranks))}.{'selected' if selected else 'all'}"


@dataclass(frozen=True, eq=False, kw_only=True)
class _Stacked(Computed):
    """One of a product's two matrices, for all its adapters. It is read from their files, so it takes no memory."""

    updates: tuple[Update, ...] = field(repr=False)

    @classmethod
    def of(cls, name: str, shape: tuple[int, int], updates: tuple[Update, ...]) -> Weight:
        return cls(name=name, type=WEIGHT_TYPES["F32"], shape=shape, storage=b"", updates=updates)


class _StackedDown(_Stacked):
    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        return np.ascontiguousarray(np.vstack([update.down() for update in self.updates])[rows]).view(np.uint8)


class _StackedUp(_Stacked):
    def stored(self, rows: Rows = ALL_ROWS) -> Bytes:
        return np.hstack([update.up(np.arange(self.rows)[rows]) for update in self.updates]).view(np.uint8)
