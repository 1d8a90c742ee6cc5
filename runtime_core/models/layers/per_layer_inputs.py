"""Gemma 4's per-layer inputs: a narrow row for each token and layer, which is added after that layer's MLP."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from runtime_core.graph import Node, Weight, ops
from runtime_core.graph.quants import Floats
from runtime_core.graph.step import Ints
from runtime_core.models.layers.builder import LinearWeights, NodeBuilder
from runtime_core.models.tensors import split_outputs, with_values


def per_layer_inputs(build: NodeBuilder, embedded: Node, *, layers: int, width: int, vocab_size: int) -> list[Node]:
    """For each layer, `(norm(projection of embedded / sqrt(its width)) + sqrt(width) * table row) / sqrt(2)`.

    Each layer has its own part of the projection, so that only `embedded` has to cross the cuts of a split.
    """
    table = build.tensors.take("model.embed_tokens_per_layer.weight", vocab_size, layers * width)
    projection = build.tensors.take("model.per_layer_model_projection.weight", layers * width, embedded.width)
    gain = build.tensors.take("model.per_layer_projection_norm.weight", width)
    gain = with_values(gain, gain.to_float() * np.float32(0.5**0.5))
    epsilon = build.epsilon * embedded.width  # which is as good as dividing the norm's input
    readers = _table_readers(table, layers, factor=(width / 2) ** 0.5)
    inputs: list[Node] = []
    for index, weight in enumerate(split_outputs(projection, [width] * layers)):
        name = f"model.layers.{index}.per_layer_input"
        projected = build.product(f"{name}.projected", embedded, LinearWeights(weight))
        normed = ops.RMSNorm(name=f"{name}.norm", x=projected, gain=gain, epsilon=epsilon)
        rows = ops.Input(name=f"{name}.rows", columns=width, from_tokens=readers[index])
        inputs.append(ops.Add(name=name, left=normed, right=rows))
    return inputs


def add_per_layer_input(build: NodeBuilder, layer: str, x: Node, own: Node) -> Node:
    """Add a layer's `own` input to the residual stream, through a gate."""
    if x.selected:
        own = ops.SelectRows(name=f"{own.name}.selected", x=own)
    name = f"{layer}.per_layer_input_gate"
    gate = ops.GELU(name=f"{name}.act", x=build.linear(name, x, own.width))
    gated = ops.Multiply(name=f"{name}.gated", left=gate, right=own)
    projected = build.linear(f"{layer}.per_layer_projection", gated, x.width)
    return ops.Add(name=f"{name}.added", left=x, right=build.norm(f"{layer}.post_per_layer_input_norm", projected))


def _table_readers(table: Weight, layers: int, *, factor: float) -> list[Callable[[Ints], Floats]]:
    """Functions that give each layer its columns of the tokens' rows.

    The table is about half of such a model and a step reads few of its rows, so it stays in the file, on the host.
    """

    @lru_cache(maxsize=1)  # every layer asks for the same tokens
    def by_layer(tokens: bytes) -> Floats:
        rows = table.to_float(np.frombuffer(tokens, np.int32)).reshape(-1, layers, table.columns // layers)
        return np.multiply(rows.swapaxes(0, 1), np.float32(factor), order="C")

    def reader(layer: int) -> Callable[[Ints], Floats]:
        return lambda tokens: by_layer(tokens.tobytes())[layer]

    return [reader(layer) for layer in range(layers)]
