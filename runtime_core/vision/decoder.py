"""Makes a decoder's graph take the rows of images, and fills in those inputs for each step."""

from collections.abc import Callable
from dataclasses import fields
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.engine.batch_scheduler import Batch
from runtime_core.engine.sequence import Span
from runtime_core.formats.checkpoint import unsupported
from runtime_core.graph import Graph, Node, Step, ops
from runtime_core.graph.quants import Floats
from runtime_core.graph.step import Ints
from runtime_core.vision.encoder import Encoder, build_graphs
from runtime_core.vision.towers import Tower

_ROWS, _TWO_WAY, _TURNS = "image_rows", "image_two_way", "image_turns"


def with_images(graph: Graph, tower: Tower) -> Graph:
    """The same decoder with the inputs that images need. Its first cut is after the embedding.

    An image's rows are added to their placeholders' embeddings, so that a step without any is given only zeros.
    """
    embedded = graph.cuts[0]
    rows = ops.Input(name=_ROWS, columns=embedded.width)
    two_way = ops.Input(name=_TWO_WAY, columns=1)
    turns = {rope.head_size: ops.Input(name=_TURNS, columns=rope.head_size) for rope in graph.find(ops.RoPE)[:1]}

    def rewrite(node: Node) -> Node:
        if node is embedded:  # nothing before it is rewritten, so it is not a copy
            return ops.Add(name="with_images", left=node, right=rows)
        if isinstance(node, ops.Attention) and tower.sees_both_ways(node):
            shared = {each.name: getattr(node, each.name) for each in fields(ops.BaseAttention)}
            return ops.SpanAttention(**shared, two_way=two_way)
        if isinstance(node, ops.RoPE) and tower.rope_axes(len(node.frequencies)) is not None:
            return ops.Rotary(name=node.name, x=node.x, turns=turns[node.head_size])
        return node

    return graph.rewritten(rewrite)


def check_tower(tower: Tower, graph: Graph) -> None:
    """Raise if the tower is damaged, or does not suit this decoder."""
    build_graphs(tower, None, graph.cuts[0].width)
    rows = tower.most_patches // tower.merge**2
    for node in filter(tower.sees_both_ways, graph.find(ops.Attention)):
        if node.window and node.window < rows:  # transformers lets a row see further ahead than its window
            raise unsupported(tower.files.path, f"images of {rows} tokens", f"at most its window, {node.window}")


class ImageInputs:
    """Implements the engine's `StepInputs` for `with_images(graph, tower)`.

    A piece is encoded only when a step reaches its rows, so one that the prefix cache covers never is.
    """

    def __init__(self, graph: Graph, tower: Tower, encoder: Encoder, *, on_close: Callable[[], None]) -> None:
        self._on_close = on_close
        self._encoder = encoder
        self._embedded = graph.cuts[0]
        self._table = graph.find(ops.Embed)[0].table
        self._is_two_way = any(map(tower.sees_both_ways, graph.find(ops.Attention)))
        self._frequencies = next((rope.frequencies for rope in graph.find(ops.RoPE)), np.zeros(0, np.float32))
        self._axes = tower.rope_axes(len(self._frequencies))

    def inputs(self, batch: Batch, step: Step) -> dict[str, Floats]:
        rows = np.zeros((len(step.tokens), self._embedded.width), np.float32)
        two_way = np.zeros((len(rows), 1), np.float32)
        has_image = False
        for (sequence, count), first in zip(batch, step.starts.tolist(), strict=False):
            past = sequence.computed
            for span in sequence.spans_within(past, past + count):
                start, stop = max(past, span.start), min(past + count, span.stop)
                own = slice(first + start - past, first + stop - past)
                encoded = self._encoder.rows(span.content)[start - span.start : stop - span.start]
                rows[own] = encoded - self._embedding(sequence.tokens[start])
                two_way[own] = has_image = True
        if not has_image:
            self._encoder.rest()
        inputs = {_ROWS: rows} | ({_TWO_WAY: two_way} if self._is_two_way else {})
        return inputs if self._axes is None else inputs | {_TURNS: self._turns(batch, step, self._axes)}

    def stats(self) -> dict[str, Any]:
        return self._encoder.stats()

    def close(self) -> None:
        self._on_close()
        self._encoder.close()

    def _embedding(self, token: int) -> Floats:
        factor = self._embedded.factor if isinstance(self._embedded, ops.Scale) else 1
        return self._table.to_float(slice(token, token + 1)) * factor

    def _turns(self, batch: Batch, step: Step, axes: NDArray[np.intp]) -> Floats:
        positions = step.positions[:, None].repeat(3, axis=1)
        for (sequence, count), first in zip(batch, step.starts.tolist(), strict=False):
            if sequence.spans:
                positions[first : first + count] = _positions(sequence.spans, sequence.computed, count)
        angles = positions.take(axes, axis=1).astype(np.float32) * self._frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


def _positions(spans: list[Span], past: int, count: int) -> Ints:
    """The (time, row, column) of a sequence's tokens. An image takes only as many positions as its longer side."""
    indexes = np.arange(past, past + count, dtype=np.int32)
    positions = indexes[:, None].repeat(3, axis=1)
    spared = 0  # by the images before these tokens, which in a decode step are all of them
    for span in takewhile(lambda span: span.start < past + count, spans):
        rows, columns = span.content.grid
        if span.stop <= past:
            spared += rows * columns - max(rows, columns)
            continue
        own = (indexes >= span.start) & (indexes < span.stop)
        offsets = indexes[own] - span.start
        positions[own] += np.stack([-offsets, offsets // columns - offsets, offsets % columns - offsets], axis=1)
        positions[indexes >= span.stop] -= rows * columns - max(rows, columns)
    return positions - spared
