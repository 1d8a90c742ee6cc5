"""The parts of a step that the host computes: RoPE's angles, argmax, and embeddings, whose table stays in the file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import argmax, rope_angles
from runtime_core.graph import Graph, Node, Outputs, Step, ops


@dataclass(frozen=True)
class Feed:
    """A model input that the host computes for each step. It has a row for each token, or for each selected token."""

    name: str
    row_shape: tuple[int, ...]
    dtype: type
    selected: bool
    values: Callable[[Step], NDArray[Any]]


class HostShare:
    """Computes a step's inputs for the compiled model, and turns that model's results into the step's outputs.

    It depends only on the graph, so it also serves a compiled model that was read from the disk cache.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.feeds: dict[object, Feed] = {}
        self._feeds_of = {node: self._declare_feeds(node) for node in graph.nodes}
        sources = {name: node.x if isinstance(node, ops.Argmax) else node for name, node in graph.outputs.items()}
        self.results = list(dict.fromkeys(sources.values()))  # the nodes of the compiled model's first outputs
        self._result_index = {name: self.results.index(node) for name, node in sources.items()}

    def feeds_of(self, node: Node) -> list[Feed]:
        return self._feeds_of[node]

    def inputs(self, step: Step) -> dict[str, NDArray[Any]]:
        inputs = {}
        for feed in self.feeds.values():
            rows = feed.values(step)
            if len(rows):
                inputs[feed.name] = np.ascontiguousarray(rows).reshape(-1, *feed.row_shape)
            else:  # OpenVINO runs the LM head even if no row is selected, so it gets one dummy row
                inputs[feed.name] = np.zeros((1, *feed.row_shape), feed.dtype)
        return inputs

    def outputs(self, request: Any, step: Step) -> Outputs:
        outputs: Outputs = {}
        for name in step.outputs:
            node = self._graph.outputs[name]
            count = len(step.rows if node.selected else step.tokens)
            rows = request.get_output_tensor(self._result_index[name]).data[:count, 0]
            outputs[name] = argmax(rows) if isinstance(node, ops.Argmax) else rows
        return outputs

    def _declare_feeds(self, node: Node) -> list[Feed]:
        match node:
            case ops.Embed(table=table):
                return [self._feed(node, (1, node.width), lambda step: table.to_float(step.tokens))]
            case ops.Input():
                return [self._feed(node, (1, node.width), lambda step: step.inputs[node.name], selected=node.selected)]
            case ops.SelectRows():
                return [self._feed("rows", (), lambda step: step.rows, dtype=np.int32, selected=True)]
            case ops.Opaque():  # an export has inputs named input_ids and position_ids
                return [
                    self._feed(node, (), lambda step: step.tokens.astype(np.int64), dtype=np.int64, name="input_ids"),
                    self._feed(
                        "at", (), lambda step: step.positions.astype(np.int64), dtype=np.int64, name="position_ids"
                    ),
                    self._feed("rows", (), lambda step: step.rows, dtype=np.int32, selected=True, name="rows"),
                ]
            case ops.RoPE():
                halves = np.tile(node.frequencies, 2)  # layers with equal frequencies share these feeds
                return [
                    self._feed((wave, halves.tobytes()), (1, 1, node.head_size), partial(_rope_table, wave, halves))
                    for wave in (np.cos, np.sin)
                ]
        return []

    def _feed(
        self,
        identity: object,
        row_shape: tuple[int, ...],
        values: Callable[[Step], NDArray[Any]],
        *,
        dtype: type = np.float32,
        selected: bool = False,
        name: str = "",
    ) -> Feed:
        """Declare a feed, or return the one that was declared with the same `identity`."""
        return self.feeds.setdefault(
            identity, Feed(name or f"feed.{len(self.feeds)}", row_shape, dtype, selected, values)
        )


def _rope_table(wave: np.ufunc, frequencies: NDArray[np.float32], step: Step) -> Any:
    return wave(rope_angles(step.positions, frequencies))
