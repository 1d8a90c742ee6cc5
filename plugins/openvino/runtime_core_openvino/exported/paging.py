"""Gives a stateful export the inputs and the outputs of our own models, with paged KV in place of its state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime_core.errors import ModelError, UnsupportedError
from runtime_core.graph import Node
from runtime_core_openvino.dynamic.attention import CACHE_PREFIXES, SEQUENCE_INPUTS
from runtime_core_openvino.exported.reader import ExportedModel, ExportedState
from runtime_core_openvino.hardware import Hardware
from runtime_core_openvino.vendor import op, ov, paged_attention_transformation, parameter
from runtime_core_openvino.weights import as_writable

_INPUTS = {"input_ids", "position_ids", "max_context_len", *SEQUENCE_INPUTS}
_AFTER_THE_HEAD = {"Add", "Convert", "Divide", "Multiply", "Tanh"}


class PagedExport:
    """An exported model after OpenVINO's paged-attention transformation. Its outputs are the nodes in `results`."""

    def __init__(self, node: ExportedModel, results: Sequence[Node], hardware: Hardware) -> None:
        self._content = node.content.stored()
        weights = ov.Tensor(as_writable(self._content), shared_memory=True)
        try:
            self.model = hardware.core.read_model(node.description.storage[:], weights)
        except RuntimeError as error:
            raise ModelError(
                f"OpenVINO cannot read {node.name} ({_cause(error)})", remedy="export the model again"
            ) from error
        try:
            paged_attention_transformation(self.model)
        except RuntimeError as error:
            raise _unsupported(node, _cause(error)) from error
        names = {port.any_name for port in self.model.inputs if not port.any_name.startswith(CACHE_PREFIXES)}
        if names != _INPUTS or self.model.get_sinks():
            raise _unsupported(node, f"it keeps other state, or needs {', '.join(sorted(names - _INPUTS)) or 'more'}")
        self._select_rows()
        self._set_results(results)

    def _set_results(self, results: Sequence[Node]) -> None:
        (logits,) = self.model.get_results()
        operations = {each.friendly_name: each for each in self.model.get_ops()}

        def value(node: Node) -> Any:
            if not isinstance(node, ExportedState):
                return logits.input_value(0)
            return op.convert(op.reshape(operations[node.reader].input_value(0), [-1, 1, node.width], False), "f32")

        self.model.add_results([op.result(value(node)) for node in results])
        self.model.remove_result(logits)

    def _select_rows(self) -> None:
        """Add the input `rows`, and keep only those rows of the logits.

        The rows are selected before the LM head if it can be found, since all rows' logits would be much of a prefill.
        """
        (result,) = self.model.get_results()
        logits = result.input(0)
        logits.replace_source_output(op.convert(logits.get_source_output(), "f32").output(0))
        last = logits.get_source_output().get_node()
        while last.get_type_name() in _AFTER_THE_HEAD and all(map(_is_constant, last.input_values()[1:])):
            last = last.input_value(0).get_node()
        selected_port = last.input(0) if last.get_type_name() == "MatMul" else logits
        rows = parameter("rows", [-1], np.int32)
        width = list(selected_port.get_partial_shape())[-1].get_length()
        every_row = op.reshape(selected_port.get_source_output(), [-1, 1, width], False)
        selected_port.replace_source_output(op.gather(every_row, rows, 0).output(0))
        self.model.add_parameters([rows])
        self.model.validate_nodes_and_infer_types()


def _is_constant(value: Any) -> bool:
    node = value.get_node()
    return (
        _is_constant(node.input_value(0)) if node.get_type_name() == "Convert" else node.get_type_name() == "Constant"
    )


def _cause(error: RuntimeError) -> str:
    return f"{str(error).strip().splitlines()[-1]:.200}"


def _unsupported(node: ExportedModel, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{node.name} cannot run with paged attention ({cause})", remedy="use a plain decoder's export"
    )
