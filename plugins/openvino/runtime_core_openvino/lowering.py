"""Our graph as an OpenVINO model with dynamic shapes. Values are [tokens, 1, width], the shape that it fuses best."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import rope_angles
from runtime_core.graph import WEIGHT_TYPES, Graph, Node, Step, ops
from runtime_core_openvino.paged_attention import PagedAttention, parameter, sequence_inputs
from runtime_core_openvino.vendor import op, ov
from runtime_core_openvino.weights import Products

Feed = Callable[[Step], NDArray[Any]]

_NO_ROWS = np.zeros(1, np.int32)  # OpenVINO runs the head in any case, so it gets one row that nobody reads


def supports(node: Node) -> bool:
    if isinstance(node, ops.Attention) and not node.causal:
        return False
    return type(node) in _RULES and all(weight.type.name in WEIGHT_TYPES for weight in node.weights)


class Lowering:
    """The model, and the host's share of each step.

    The host looks up embeddings, so that the table stays in the file, and works out RoPE's angles and the argmax.
    """

    def __init__(self, graph: Graph, threads: int) -> None:
        self._values: dict[Node, Any] = {}
        self._feeds: dict[str, tuple[Any, Feed]] = {}
        self._attention = PagedAttention()
        self._siblings = _sibling_products(graph)
        with ThreadPoolExecutor(threads) as workers:
            self.products = Products(workers)
            for node in graph.nodes:
                if node not in self._values:
                    self._values[node] = _RULES[type(node)](self, node, *(self._values[x] for x in node.inputs))

        sources = {name: node.x if isinstance(node, ops.Argmax) else node for name, node in graph.outputs.items()}
        results = list(dict.fromkeys(sources.values()))
        self.result_index = {name: results.index(node) for name, node in sources.items()}
        self.cache_names = list(self._attention.caches)
        self.model = ov.Model(
            [op.result(self._values[node]) for node in results],
            [*(node for node, _ in self._feeds.values()), *self._attention.parameters],
        )

    def inputs(self, step: Step) -> dict[str, NDArray[Any]]:
        """Everything that the model needs for a step, except the caches."""
        inputs = {name: feed(step) for name, (_, feed) in self._feeds.items()}
        return inputs | sequence_inputs(step) if self.cache_names else inputs

    def _input(self, name: str, shape: list[int], dtype: type, feed: Feed) -> Any:
        if name not in self._feeds:
            self._feeds[name] = parameter(name, shape, dtype), feed
        return self._feeds[name][0]

    def _embed(self, node: ops.Embed) -> Any:
        return self._input(node.name, [-1, 1, node.width], np.float32, lambda s: node.table.to_float(s.tokens)[:, None])

    def _linear(self, node: ops.Linear, x: Any) -> Any:
        siblings = self._siblings.get(node, [node])
        product = self.products.multiply(x, [sibling.weight for sibling in siblings])
        parts = op.variadic_split(product, 2, [s.width for s in siblings]).outputs() if siblings[1:] else [product]
        for sibling, part in zip(siblings, parts, strict=True):
            self._values[sibling] = part if sibling.bias is None else op.add(part, sibling.bias.to_float()[None])
        return self._values[node]

    def _rms_norm(self, node: ops.RMSNorm, x: Any) -> Any:
        size = node.gain.columns
        runs = x if size == node.width else op.reshape(x, [-1, node.width // size, size], False)
        mean_square = op.reduce_mean(op.power(runs, np.float32(2)), [-1], True)
        inverse = op.power(op.sqrt(op.add(mean_square, np.float32(node.epsilon))), np.float32(-1))
        normed = op.multiply(op.constant(node.gain.to_float()[None]), op.multiply(runs, inverse))
        return normed if size == node.width else _rows(normed, node)

    def _rope(self, node: ops.RoPE, x: Any) -> Any:
        size, both_halves = node.head_size, np.tile(node.frequencies, 2)
        cos, sin = (
            self._input(
                f"{wave.__name__} of {both_halves.tobytes().hex()}",  # layers with equal tables share an input
                [-1, 1, 1, size],
                np.float32,
                lambda step, wave=wave: wave(rope_angles(step.positions, both_halves))[:, None],  # type: ignore[misc]
            )
            for wave in (np.cos, np.sin)
        )
        heads = op.reshape(x, [-1, node.width // size, 1, size], False)
        first, second = op.slice(heads, [0], [size // 2], [1], [3]), op.slice(heads, [size // 2], [2**31 - 1], [1], [3])
        turned = op.concat([op.multiply(second, np.float32(-1)), first], -1)
        return _rows(op.add(op.multiply(heads, cos), op.multiply(turned, sin)), node)

    def _attend(self, node: ops.Attention, queries: Any, cache: tuple[Any, Any]) -> Any:
        widths = (node.width, node.cache.width, node.cache.width)
        flat = [op.reshape(x, [-1, width], False) for x, width in zip((queries, *cache), widths, strict=True)]
        return _rows(self._attention.attend(node, *flat), node)

    def _select_rows(self, node: ops.SelectRows, x: Any) -> Any:
        return op.gather(x, self._input("rows", [-1], np.int32, lambda s: s.rows if len(s.rows) else _NO_ROWS), 0)


_RULES: dict[type[Node], Callable[..., Any]] = {
    ops.Embed: Lowering._embed,
    ops.Linear: Lowering._linear,
    ops.RMSNorm: Lowering._rms_norm,
    ops.RoPE: Lowering._rope,
    ops.KVWrite: lambda _, node, keys, values: (keys, values),  # paged attention does the writing
    ops.Attention: Lowering._attend,
    ops.SiLU: lambda _, node, x: op.swish(x),
    ops.GELU: lambda _, node, x: op.gelu(x, "TANH"),
    ops.Add: lambda _, node, left, right: op.add(left, right),
    ops.Multiply: lambda _, node, left, right: op.multiply(left, right),
    ops.Scale: lambda _, node, x: _times(x, node.factor),
    ops.Softcap: lambda _, node, x: _times(op.tanh(_times(x, 1 / node.cap)), node.cap),
    ops.Concat: lambda _, node, left, right: op.concat([left, right], 2),
    ops.SelectRows: Lowering._select_rows,
    ops.Argmax: lambda _, node, x: None,
}


def _sibling_products(graph: Graph) -> dict[Node, list[ops.Linear]]:
    """Quantised products of one input and one type run as one, which quantises that input only once."""
    groups = defaultdict(list)
    for node in graph.find(ops.Linear):
        if node.weight.type.bits:
            groups[node.x, node.weight.type].append(node)
    return {node: group for group in groups.values() for node in group}


def _rows(x: Any, node: Node) -> Any:
    return op.reshape(x, [-1, 1, node.width], False)


def _times(x: Any, factor: float) -> Any:
    return op.multiply(x, np.float32(factor))
