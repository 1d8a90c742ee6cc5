"""`PagedCausalConv1D`, `PagedGatedDeltaNet` and `PagedSelectiveSSM`, which update a table of states in place.

They are private, and Python has no constructors for them. The CPU device teaches OpenVINO's IR reader to make them, so
that it can import its own compiled models, and each node here is read from an IR that holds nothing else.

The last five inputs of each describe the sequences, as `slots.SEQUENCE_INPUTS` lists them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime_core_openvino.vendor import op, ov

_PRECISIONS = {"f32": "FP32", "i32": "I32"}


def paged_causal_conv(x: Any, states: Any, taps: Any, sequences: Sequence[Any]) -> Any:
    """`x` and the result are [tokens, width], `states` is [slots, width, taps], and `taps` is [width, 1, taps]."""
    no_bias = op.constant(np.zeros(taps.shape[0], np.float32))
    return _new_node("PagedCausalConv1D", [x, states, taps, no_bias, *sequences])


def paged_gated_delta(qkv: Sequence[Any], states: Any, log_decay: Any, beta: Any, sequences: Sequence[Any]) -> Any:
    """Queries, keys, values and the result are [tokens, heads, size], and `states` is [slots, heads, value, key].

    Neighbouring value heads share a key head. The kernel divides the queries by the root of their size.
    """
    return _new_node("PagedGatedDeltaNet", [*qkv, states, log_decay, beta, *sequences])


def paged_selective_ssm(rate: Any, steps: Any, xbc: Sequence[Any], states: Any, sequences: Sequence[Any]) -> Any:
    """x and the result are [tokens, heads, size], and b and c are [tokens, groups, state size].

    `rate` is [heads], `steps` is [tokens, heads], and `states` is [slots, heads, size, state size].
    """
    x, b, c = xbc
    return _new_node("PagedSelectiveSSM", [rate, steps, b, x, c, states, *sequences], like=3)


def _new_node(kind: str, inputs: Sequence[Any], like: int = 0) -> Any:
    """`like` is the index of an input that has the result's type and rank."""
    values = [value if isinstance(value, ov.Output) else value.output(0) for value in inputs]
    signature = tuple((value.get_element_type().get_type_name(), len(value.get_partial_shape())) for value in values)
    node = _template(kind, signature, signature[like]).clone().get_result().input_value(0).get_node()
    node.set_arguments(values)
    node.validate_and_infer_types()
    return node


@functools.cache
def _template(kind: str, signature: tuple[tuple[str, int], ...], result: tuple[str, int]) -> Any:
    """A model of one node, whose inputs and result have these element types and ranks."""
    count = len(signature)
    layers = [
        f'<layer id="{index}" name="input{index}" type="Parameter" version="opset1">'
        f'<data element_type="{element}" shape="{",".join("?" * rank)}"/>'
        f"<output>{_port(0, element, rank)}</output></layer>"
        for index, (element, rank) in enumerate(signature)
    ]
    ports = "".join(_port(index, *each) for index, each in enumerate(signature))
    layers += [
        f'<layer id="{count}" name="{kind}" type="{kind}" version="extension">'
        f"<input>{ports}</input><output>{_port(count, *result)}</output></layer>",
        f'<layer id="{count + 1}" name="result" type="Result" version="opset1">'
        f"<input>{_port(0, *result)}</input></layer>",
    ]
    edges = [_edge(index, 0, count, index) for index in range(count)] + [_edge(count, count, count + 1, 0)]
    text = f'<net name="{kind}" version="11"><layers>{"".join(layers)}</layers><edges>{"".join(edges)}</edges></net>'
    core = ov.Core()
    core.get_versions("CPU")  # this loads the device, and with it the reader's extensions
    return core.read_model(text.encode()).clone()  # unlike what was read, a copy may outlive the device's library


def _port(index: int, element: str, rank: int) -> str:
    return f'<port id="{index}" precision="{_PRECISIONS[element]}">{"<dim>-1</dim>" * rank}</port>'


def _edge(source: int, source_port: int, target: int, target_port: int) -> str:
    return f'<edge from-layer="{source}" from-port="{source_port}" to-layer="{target}" to-port="{target_port}"/>'
