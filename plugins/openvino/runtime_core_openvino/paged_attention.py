"""OpenVINO's paged attention: a private operation, whose list of inputs grows from release to release."""

from typing import Any

import numpy as np

from runtime_core.graph import Step, ops
from runtime_core_openvino.vendor import op, ov, paged_attention_transformation

_SEQUENCE_INPUTS = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")
_FIRST_OPTIONAL_INPUT = 13


def parameter(name: str, shape: list[int], element_type: Any) -> Any:
    node = op.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node


class PagedAttention:
    """Makes the attention nodes of one model, and the parameters that they need."""

    def __init__(self) -> None:
        self._sequences = [parameter(name, [-1], np.int32) for name in _SEQUENCE_INPUTS]
        self._longest = parameter("max_context_len", [], np.int32)
        self._alibi, self._optional = _neutral_inputs()
        self.caches: dict[str, Any] = {}

    @property
    def parameters(self) -> list[Any]:
        return [*self._sequences, self._longest, *self.caches.values()] if self.caches else []

    def attend(self, node: ops.Attention, queries: Any, keys: Any, values: Any) -> Any:
        """Writes the cache and attends to it. All values are [tokens, heads * head size]."""
        # OpenVINO finds caches by these names, and gives them their type and shape when it compiles.
        names = [f"{kind}_cache.{len(self.caches) // 2}" for kind in ("key", "value")]
        self.caches |= {name: parameter(name, [-1] * 4, ov.Type.dynamic) for name in names}
        inputs = [
            *(queries, keys, values),
            *(self.caches[name] for name in names),
            *self._sequences,
            op.constant(np.float32(node.scale)),
            op.constant(np.int32(node.window or 0)),
            self._alibi,
            self._longest,
            *self._optional,
        ]
        attention = ov.op._PagedAttentionExtension([value.output(0) for value in inputs])
        for kind in "kv":
            attention.get_rt_info()[f"{kind}_head_size"] = node.cache.head_size
            attention.get_rt_info()[f"num_{kind}_heads"] = node.cache.heads
        return attention.output(0)


def sequence_inputs(step: Step) -> dict[str, Any]:
    """The values of the parameters that describe a step's sequences."""
    sequences, width = step.block_tables.shape
    return {
        "past_lens": step.past_lengths,
        "subsequence_begins": step.starts,
        "block_indices": step.block_tables.reshape(-1),
        "block_indices_begins": np.arange(0, (sequences + 1) * width, width, dtype=np.int32),
        "max_context_len": np.array(step.lengths.max(), np.int32),
    }


def _neutral_inputs() -> tuple[Any, list[Any]]:
    """The constants that turn the optional features off, as this release's own conversion of a tiny model has them."""
    tokens, mask, positions = (
        parameter(n, [-1, -1], np.int64) for n in ("input_ids", "attention_mask", "position_ids")
    )
    beams = parameter("beam_idx", [-1], np.int32)
    hidden = op.gather(op.constant(np.ones((1, 32), np.float32)), op.add(tokens, positions), 0)

    def heads() -> Any:
        return op.transpose(op.reshape(hidden, [0, 0, 2, 16], True), [0, 2, 1, 3])

    caches, sinks = [], []
    for name in ("keys", "values"):
        info = ov.op.util.VariableInfo()
        info.variable_id, info.data_shape, info.data_type = name, ov.PartialShape([-1, 2, -1, 16]), ov.Type.f32
        variable = ov.op.util.Variable(info)
        past = op.read_value(op.constant(np.zeros((1, 2, 0, 16), np.float32)), variable)
        caches.append(op.concat([op.gather(past, beams, 0), heads()], 2))
        sinks.append(op.assign(caches[-1], variable))
    attended = op.scaled_dot_product_attention(heads(), *caches, op.convert(op.unsqueeze(mask, [1, 2]), np.float32))
    model = ov.Model([op.result(attended)], sinks, [tokens, mask, positions, beams])

    paged_attention_transformation(model)
    (node,) = (node for node in model.get_ops() if node.get_type_name() == "PagedAttentionExtension")
    inputs = [value.get_node() for value in node.input_values()]
    return inputs[11], inputs[_FIRST_OPTIONAL_INPUT:]
