"""OpenVINO's paged attention: a private operation, whose list of inputs grows from release to release."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from runtime_core.backend import Limits
from runtime_core.graph import Graph, Step, ops
from runtime_core_openvino.vendor import op, ov, paged_attention_transformation, parameter

CACHE_PREFIXES = ("key_cache.", "value_cache.")
_TYPE = ov.DiscreteTypeInfo("PagedAttentionExtension", "extension")
SEQUENCE_INPUTS = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
_WINDOW_INDICES = "window_block_indices"
_FIRST_OPTIONAL_INPUT = 13
_SINKS_INPUT = 20
_TOKEN_TYPES_INPUT = 25


def cache_names(graph: Graph) -> dict[ops.KVWrite, list[str]]:
    """The names of each cache's keys and values.

    OpenVINO finds the caches by these names, and gives them their type and shape when it compiles.
    """
    nodes = graph.find(ops.KVWrite)
    return {node: [f"{prefix}{index}" for prefix in CACHE_PREFIXES] for index, node in enumerate(nodes)}


def step_limits(graph: Graph, wanted: Limits) -> Limits:
    """Limit a step's tokens to the smallest window of any attention that may see later tokens.

    Without a causal mask, OpenVINO applies the window only to past tokens, so the step itself must fit into it.
    """
    two_way = [*graph.find(ops.SpanAttention), *(node for node in graph.find(ops.Attention) if not node.causal)]
    windows = [node.window for node in two_way if node.window]
    return replace(wanted, tokens=min([wanted.tokens, *windows]))


class PagedAttention:
    """Makes the attention nodes of one model, and the parameters that they need."""

    def __init__(self, graph: Graph) -> None:
        self._windows = graph.windows
        self._names = cache_names(graph)
        self._sequences = [parameter(name, [-1], np.int32) for name in SEQUENCE_INPUTS]
        self._window_indices = [parameter(_WINDOW_INDICES, [-1], np.int32)] if graph.windows else []
        self._max_context_len = parameter("max_context_len", [], np.int32)
        self._alibi, self._optional = _neutral_inputs()
        self._caches: dict[str, Any] = {}
        self.parameters: list[Any] = []
        self.results: list[Any] = []

    def attend(self, node: ops.BaseAttention, queries: Any, keys: Any, values: Any, *two_way: Any) -> Any:
        """Nodes that share a cache each write the same keys and values to it, so their order does not matter."""
        names = self._names[node.cache]
        past, begins, indices, indices_begins = self._sequences
        self._caches |= {name: parameter(name, [-1] * 4, ov.Type.dynamic) for name in names if name not in self._caches}
        self.parameters = [*self._sequences, *self._window_indices, self._max_context_len, *self._caches.values()]
        inputs = [
            *(queries, keys, values),
            *(self._caches[name] for name in names),
            *(past, begins, self._window_indices[0] if node.cache in self._windows else indices, indices_begins),
            op.constant(np.float32(node.scale)),
            op.constant(np.int32(node.window or 0)),
            self._alibi,
            self._max_context_len,
            *self._optional,
        ]
        # Token type 1 is meant for images: a sequence's consecutive tokens of that type all attend to one another.
        if isinstance(node, ops.SinkAttention):
            inputs[_SINKS_INPUT] = op.constant(node.sinks.to_float().reshape(1, -1, 1, 1))
        elif isinstance(node, ops.SpanAttention):
            inputs[_TOKEN_TYPES_INPUT] = op.convert(op.reshape(*two_way, [-1], False), np.int32)
        elif isinstance(node, ops.Attention) and not node.causal:
            inputs[_TOKEN_TYPES_INPUT] = op.broadcast(np.int32(1), op.gather(op.shape_of(queries), [0], 0))
        return _paged_attention_node(
            [value.output(0) for value in inputs], node.cache.heads, node.cache.head_size
        ).output(0)


class RestoredAttention(ov.Op):  # type: ignore[misc]
    """An extension that stands in for the operation while the CPU imports a model, and yields the real one.

    OpenVINO's export drops the operation's head sizes, and its import then refuses the model for lack of them.
    """

    def __init__(self) -> None:
        super().__init__(self)

    @classmethod
    def get_type_info(cls) -> Any:
        return _TYPE

    def set_arguments(self, inputs: list[Any]) -> None:
        self._inputs = inputs

    def visit_attributes(self, visitor: Any) -> bool:
        return False

    def outputs(self) -> Any:
        _, heads, _, head_size = self._inputs[3].get_partial_shape()  # the key cache
        return _paged_attention_node(self._inputs, heads.get_length(), head_size.get_length()).outputs()


def sequence_inputs(step: Step, block_size: int, *, windowed: bool) -> dict[str, Any]:
    """The values of the parameters that describe a step's sequences.

    The block tables are joined without their padding, which the GPU does not accept.
    """
    lengths = step.lengths.tolist()
    counts = [-(-length // block_size) for length in lengths]

    def indices(tables: Any) -> Any:
        return np.concatenate([row[:count] for row, count in zip(tables, counts, strict=True)])

    inputs = {
        "past_lens": step.past_lengths,
        "subsequence_begins": step.starts,
        "block_indices": indices(step.block_tables),
        "block_indices_begins": np.array([0, *accumulate(counts)], np.int32),
        "max_context_len": np.array(max(lengths), np.int32),
    }
    if windowed:
        inputs[_WINDOW_INDICES] = indices(step.tables(windowed=True))
    return inputs


def _paged_attention_node(inputs: list[Any], heads: int, head_size: int) -> Any:
    attention = ov.op._PagedAttentionExtension(inputs)
    for kind in "kv":
        attention.get_rt_info()[f"{kind}_head_size"] = head_size
        attention.get_rt_info()[f"num_{kind}_heads"] = heads
    return attention


def _neutral_inputs() -> tuple[Any, list[Any]]:
    """Return the constants that turn paged attention's optional features off: ALiBi's slopes, and a list of the rest.

    They differ between releases, so they are read from the installed OpenVINO's own conversion of a tiny model.
    """
    tokens, mask, positions = (
        parameter(n, [-1, -1], np.int64) for n in ("input_ids", "attention_mask", "position_ids")
    )
    beams = parameter("beam_idx", [-1], np.int32)
    hidden = op.gather(op.constant(np.ones((1, 32), np.float32)), op.add(tokens, positions), 0)

    def heads() -> Any:
        return op.transpose(op.reshape(hidden, [0, 0, 2, 16], True), [0, 2, 1, 3])

    caches = []
    sinks = []
    for name in ("keys", "values"):
        info = ov.op.util.VariableInfo()
        info.variable_id = name
        info.data_shape = ov.PartialShape([-1, 2, -1, 16])
        info.data_type = ov.Type.f32
        variable = ov.op.util.Variable(info)
        past = op.read_value(op.constant(np.zeros((1, 2, 0, 16), np.float32)), variable)
        caches.append(op.concat([op.gather(past, beams, 0), heads()], 2))
        sinks.append(op.assign(caches[-1], variable))
    attended = op.scaled_dot_product_attention(heads(), *caches, op.convert(op.unsqueeze(mask, [1, 2]), np.float32))
    model = ov.Model([op.result(attended)], sinks, [tokens, mask, positions, beams])

    paged_attention_transformation(model)
    (node,) = (node for node in model.get_ops() if node.get_type_name() == _TYPE.name)
    inputs = [value.get_node() for value in node.input_values()]
    return inputs[11], inputs[_FIRST_OPTIONAL_INPUT:]
