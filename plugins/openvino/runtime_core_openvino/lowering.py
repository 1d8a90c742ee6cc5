"""Turns the core's graph into an OpenVINO model. Values are [tokens, 1, width], the shape that OpenVINO fuses best."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from runtime_core.backend import note_loaded
from runtime_core.graph import WEIGHT_TYPES, Graph, Node, ops
from runtime_core_openvino import gather_matmul
from runtime_core_openvino.activations import ACTIVATIONS, clamp
from runtime_core_openvino.experts import experts
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.host_share import HostShare
from runtime_core_openvino.routers import sigmoid_router, softmax_router
from runtime_core_openvino.vendor import op, ov, parameter
from runtime_core_openvino.weights import Products

_EXPERT_OPERATIONS = (ops.SoftmaxRouter, ops.SigmoidRouter, ops.BaseExperts)


def supports(node: Node, hardware: Hardware) -> bool:
    # A GPU or an NPU would route in 16 bits, and neither has been seen to skip the experts that are not chosen.
    if isinstance(node, _EXPERT_OPERATIONS) and not (hardware.family == "CPU" and gather_matmul.is_available()):
        return False
    # The paged kernels need dynamic shapes, and a GPU computes in 16 bits, which the state must not.
    if isinstance(node, ops.Recurrent) and (hardware.static or hardware.family != "CPU"):
        return False
    # A static step is too short for an image, and a GPU's kernels ignore token types once there are past tokens.
    if isinstance(node, ops.SpanAttention) and (hardware.static or hardware.family != "CPU"):
        return False
    return type(node) in _RULES and all(weight.type.name in WEIGHT_TYPES for weight in node.weights)


class Attention(Protocol):
    """Builds attention for dynamic or for static shapes, and lists the parameters and results that it needs."""

    parameters: list[Any]
    results: list[Any]

    def attend(self, node: ops.BaseAttention, queries: Any, keys: Any, values: Any, *two_way: Any) -> Any:
        """Add one attention node. Its inputs and its result are [tokens, width]. `SpanAttention` has one more."""


class RecurrentOperations(Protocol):
    """Builds the recurrent operations, whose inputs are [tokens, width], and lists their parameters and results."""

    parameters: list[Any]
    results: list[Any]

    def convolve(self, node: ops.CausalConv, x: Any) -> Any: ...

    def gated_delta(self, node: ops.GatedDelta, qkv: Any, a: Any, b: Any) -> Any: ...

    def mamba2(self, node: ops.Mamba2, xbc: Any, dt: Any) -> Any: ...


class Lowering:
    """Builds `model` from a graph. Its shapes are dynamic where `tokens` and `rows` are -1.

    The model's constants share this object's arrays, so this object must outlive the model.
    """

    def __init__(
        self,
        graph: Graph,
        hardware: Hardware,
        attention: Attention,
        tokens: int = -1,
        rows: int = -1,
        *,
        recurrence: RecurrentOperations | None = None,
    ) -> None:
        host = HostShare(graph)
        self._attention = attention
        self._recurrence = recurrence
        self._siblings = _sibling_products(graph)
        fed = {
            feed: parameter(feed.name, [rows if feed.selected else tokens, *feed.row_shape], feed.dtype)
            for feed in host.feeds.values()
        }
        self._values: dict[Node, Any] = {}
        with ThreadPoolExecutor(hardware.threads) as workers:
            bfloat16 = hardware.takes_bfloat16(graph)
            self._products = Products(workers, in_bands=hardware.family == "CPU" and not bfloat16, signed=not bfloat16)
            for node in graph.nodes:
                if node not in self._values:
                    inputs = [*(self._values[x] for x in node.inputs), *(fed[feed] for feed in host.feeds_of(node))]
                    self._values[node] = _RULES[type(node)](self, node, *inputs)
                for weight in node.weights:  # those that need no conversion are loaded too
                    note_loaded(weight)
        results = [*(self._values[node] for node in host.results), *attention.results]
        parameters = [*fed.values(), *attention.parameters]
        if recurrence:
            results += recurrence.results
            parameters += recurrence.parameters
        self.model = ov.Model([op.result(value) for value in results], parameters)

    def _linear(self, node: ops.Linear, x: Any) -> Any:
        siblings = self._siblings.get(node, [node])
        product = self._products.multiply(x, [sibling.weight for sibling in siblings])
        parts = op.variadic_split(product, 2, [s.width for s in siblings]).outputs() if len(siblings) > 1 else [product]
        for sibling, part in zip(siblings, parts, strict=True):
            self._values[sibling] = part if sibling.bias is None else op.add(part, sibling.bias.to_float()[None])
        return self._values[node]

    def _rms_norm(self, node: ops.RMSNorm, x: Any) -> Any:
        size = node.gain.columns
        runs = x if size == node.width else op.reshape(x, [-1, node.width // size, size], False)
        mean_square = op.reduce_mean(op.power(runs, np.float32(2)), [-1], True)
        inverse = op.power(op.sqrt(op.add(mean_square, np.float32(node.epsilon))), np.float32(-1))
        normed = op.multiply(op.constant(node.gain.to_float()[None]), op.multiply(runs, inverse))
        return normed if size == node.width else _as_token_rows(normed, node)

    def _attend(self, node: ops.BaseAttention, queries: Any, cache: tuple[Any, Any], *two_way: Any) -> Any:
        flat = [op.reshape(queries, [-1, node.width], False), *cache, *two_way]
        return _as_token_rows(self._attention.attend(node, *flat), node)

    def _recur(self, node: ops.Recurrent, *inputs: Any) -> Any:
        assert self._recurrence
        flat = [op.reshape(x, [-1, source.width], False) for x, source in zip(inputs, node.inputs, strict=True)]
        kinds: dict[type[Node], Callable[..., Any]] = {
            ops.CausalConv: self._recurrence.convolve,
            ops.GatedDelta: self._recurrence.gated_delta,
            ops.Mamba2: self._recurrence.mamba2,
        }
        return _as_token_rows(kinds[type(node)](node, *flat), node)

    def _experts(self, node: ops.BaseExperts, x: Any, routing: Any) -> Any:
        return experts(node, x, routing, self._products)


_RULES: dict[type[Node], Callable[..., Any]] = {
    ops.Embed: lambda _, node, rows: rows,
    ops.Input: lambda _, node, rows: rows,
    ops.Linear: Lowering._linear,
    ops.RMSNorm: Lowering._rms_norm,
    ops.LayerNorm: lambda _, node, x: _layer_norm(node, x),
    ops.RoPE: lambda _, node, x, cos, sin: _rotate(node, x, cos, sin),
    ops.Rotary: lambda _, node, x, turns: _rotate(node, x, *_waves(node, turns)),
    # Attention does the writing.
    ops.KVWrite: lambda _, node, *rows: tuple(op.reshape(x, [-1, node.width], False) for x in rows),
    ops.Attention: Lowering._attend,
    ops.SinkAttention: Lowering._attend,
    ops.SpanAttention: Lowering._attend,
    ops.CausalConv: Lowering._recur,
    ops.GatedDelta: Lowering._recur,
    ops.Mamba2: Lowering._recur,
    ops.Sigmoid: lambda _, node, x: op.sigmoid(x),
    ops.SiLU: lambda _, node, x: ACTIVATIONS["silu"](x),
    ops.GELU: lambda _, node, x: ACTIVATIONS["gelu"](x),
    ops.ErfGELU: lambda _, node, x: op.gelu(x, "ERF"),
    ops.ReLU: lambda _, node, x: clamp(x, low=0),
    ops.Clamp: lambda _, node, x: clamp(x, node.low, node.high),
    ops.AddColumns: lambda _, node, x: op.add(x, node.terms[None, None]),
    ops.ScaleColumns: lambda _, node, x: op.multiply(x, node.factors[None, None]),
    ops.GatherColumns: lambda _, node, x: op.gather(x, node.columns, 2),
    ops.Add: lambda _, node, left, right: op.add(left, right),
    ops.Multiply: lambda _, node, left, right: op.multiply(left, right),
    ops.Scale: lambda _, node, x: _times(x, node.factor),
    ops.Softcap: lambda _, node, x: _times(op.tanh(_times(x, 1 / node.cap)), node.cap),
    ops.Concat: lambda _, node, left, right: op.concat([left, right], 2),
    ops.PreviousRow: lambda _, node, x: _previous_row(x, node.width),
    ops.SoftmaxRouter: lambda _, node, logits: softmax_router(node, logits),
    ops.SigmoidRouter: lambda _, node, logits: sigmoid_router(node, logits),
    ops.Experts: Lowering._experts,
    ops.ClampedExperts: Lowering._experts,
    ops.SquaredReLUExperts: Lowering._experts,
    ops.SelectRows: lambda _, node, x, rows: op.gather(x, rows, 0),
    ops.Argmax: lambda _, node, x: None,  # the host takes it
}


def _sibling_products(graph: Graph) -> dict[Node, list[ops.Linear]]:
    """Map each quantised `Linear` to all those with the same input and weight type.

    Each such group runs as one product, so that its input is quantised only once.
    """
    groups = defaultdict(list)
    for node in graph.find(ops.Linear):
        if node.weight.type.bits:
            groups[node.x, node.weight.type].append(node)
    return {node: group for group in groups.values() for node in group}


def _layer_norm(node: ops.LayerNorm, x: Any) -> Any:
    normed = op.mvn(x, [2], True, node.epsilon, "inside_sqrt")
    return op.add(op.multiply(normed, node.gain.to_float()[None]), node.bias.to_float()[None])


def _waves(node: ops.Rotary, turns: Any) -> list[Any]:
    """The cosines and the sines, each as [tokens, 1, 1, head size]."""
    halves = op.split(op.reshape(turns, [-1, 1, 1, node.head_size], False), 3, 2).outputs()
    return [op.concat([half, half], 3) for half in halves]


def _rotate(node: ops.RoPE | ops.Rotary, x: Any, cos: Any, sin: Any) -> Any:
    size = node.head_size
    heads = op.reshape(x, [-1, node.width // size, 1, size], False)
    first = op.slice(heads, [0], [size // 2], [1], [3])
    second = op.slice(heads, [size // 2], [2**31 - 1], [1], [3])
    turned = op.concat([op.multiply(second, np.float32(-1)), first], -1)
    return _as_token_rows(op.add(op.multiply(heads, cos), op.multiply(turned, sin)), node)


def _as_token_rows(x: Any, node: Node) -> Any:
    return op.reshape(x, [-1, 1, node.width], False)


def _previous_row(x: Any, width: int) -> Any:
    return op.slice(op.concat([op.constant(np.zeros((1, 1, width), np.float32)), x], 0), [0], [-1], [1], [0])


def _times(x: Any, factor: float) -> Any:
    return op.multiply(x, np.float32(factor))
