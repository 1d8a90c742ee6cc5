"""`GatherMatmul`, the CPU device's private operation that multiplies each row by the matrix that an index picks.

It is what llama.cpp calls `MUL_MAT_ID`. OpenVINO makes it from the public `GroupedMatMul`, which is not enough for us:
it then finds the indices in time that is quadratic in the rows, and it cannot import a model that it exported. Python
has no constructor for the operation, so nodes are copied from OpenVINO's own conversion of a tiny model.
"""

import functools
import logging
from typing import Any

import numpy as np

from runtime_core.errors import Error
from runtime_core_openvino.vendor import grouped_matmul, op, ov

log = logging.getLogger("runtime_core.openvino")

_PLAIN = ov.DiscreteTypeInfo("GatherMatmul", "extension")
_COMPRESSED = ov.DiscreteTypeInfo("GatherMatmulCompressed", "")  # what the former becomes with quantised weights
_BIAS_INPUT = 3  # the inputs before it are the rows, the matrices and the indices


def is_available() -> bool:
    """Whether this CPU has the kernel, also for compressed weights. Without AVX2, OpenVINO would expand those."""
    return _templates().keys() == {_PLAIN.name, _COMPRESSED.name}


def gather_matmul(x: Any, matrices: Any, *, indices: Any) -> Any:
    """Build `x[i] @ matrices[indices[i]].T` for each row i. `x` and the result are [rows, 1, width]."""
    _, outputs, columns = matrices.shape
    inputs = [op.reshape(x, [1, -1, columns], False), matrices, op.reshape(indices, [-1, 1], False)]
    node = _new_node(_PLAIN, [value.output(0) for value in inputs])
    return op.reshape(node, [-1, 1, outputs], False)


def import_extensions() -> list[Any]:
    """The extensions that an `ov.Core` needs to import a compiled model with this operation."""
    return [_restorer(_PLAIN), _restorer(_COMPRESSED)]


def _restorer(kind: Any) -> Any:
    class Restored(ov.Op):  # type: ignore[misc]
        """Stands in for the operation while a model is imported, and yields the real one."""

        def __init__(self) -> None:
            super().__init__(self)

        @classmethod
        def get_type_info(cls) -> Any:
            return kind

        def set_arguments(self, inputs: list[Any]) -> None:
            self._inputs = inputs

        def visit_attributes(self, visitor: Any) -> bool:
            return False

        def outputs(self) -> Any:
            return _new_node(kind, self._inputs).outputs()

    return ov.OpExtension(Restored)


def _new_node(kind: Any, inputs: list[Any]) -> Any:
    """A node with these inputs. Any later ones are the template's, whose empty constant says that there is no bias."""
    node = _templates()[kind.name].clone().get_result().input_value(0).get_node()
    node.set_arguments([*inputs, *node.input_values()[len(inputs) :]])
    node.validate_and_infer_types()
    return node


@functools.cache
def _templates() -> dict[str, Any]:
    """For each form of the operation that OpenVINO makes on this CPU, a model of only that node, by its type's name."""
    x, ends = op.parameter([-1, 64], np.float32), op.parameter([2], np.int32)
    codes = op.convert(op.constant(np.arange(2 * 32 * 64).reshape(2, 32, 2, 32) % 7, ov.Type.i4), "f32")
    scales = np.linspace(1, 2, 2 * 32 * 2, dtype=np.float32).reshape(2, 32, 2, 1)
    stacks = [op.constant(np.ones((2, 32, 64), np.float32)), op.reshape(op.multiply(codes, scales), [2, 32, 64], False)]
    copies: list[Any] = []
    observer = _Observer([grouped_matmul(x, stack, ends).output(0) for stack in stacks], copies)
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    try:
        ov.Core().compile_model(ov.Model([op.result(observer)], [x, ends]), "CPU", config)
    except RuntimeError as error:
        log.info("OpenVINO cannot run experts on this CPU: %.300s", Error(error))
        return {}
    converted = [value.get_node().input_value(0).get_node() for value in copies[-1].input_values()]  # past a Squeeze
    return {node.get_type_name(): _alone(node) for node in converted if node.get_type_name().startswith(_PLAIN.name)}


def _alone(node: Any) -> Any:
    values = node.input_values()
    parameters = [op.parameter(value.get_partial_shape(), value.get_element_type()) for value in values[:_BIAS_INPUT]]
    node.set_arguments([*(parameter.output(0) for parameter in parameters), *values[_BIAS_INPUT:]])
    for name in list(node.get_rt_info()):  # an import refuses a node that already has the attributes that it reads
        del node.get_rt_info()[name]
    return ov.Model([node], parameters)


class _Observer(ov.Op):  # type: ignore[misc]
    """A node that lists its `copies`. OpenVINO converts a copy of a model, which is reachable in no other way."""

    def __init__(self, inputs: list[Any], copies: list[Any]) -> None:
        super().__init__(self, inputs)
        self._copies = copies
        copies.append(self)

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, self.get_input_element_type(0), self.get_input_partial_shape(0))

    def clone_with_new_inputs(self, inputs: list[Any]) -> Any:
        return _Observer(inputs, self._copies)

    def has_evaluate(self) -> bool:
        return True  # or the CPU would not compile it; it is never run

    def visit_attributes(self, visitor: Any) -> bool:
        return True
