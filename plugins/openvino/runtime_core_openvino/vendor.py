"""The only module that imports OpenVINO, which it does without sending telemetry.

`import openvino` reports a usage event unless `openvino_telemetry` is missing. That package is therefore hidden during
the import, which leaves the user's environment and opt-in settings as they are.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar


@contextlib.contextmanager
def _hidden(name: str) -> Iterator[None]:
    loaded = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if loaded is None:
            del sys.modules[name]
        else:
            sys.modules[name] = loaded


with _hidden("openvino_telemetry"):
    import openvino as ov
    from openvino import opset13 as op
    from openvino._offline_transformations import paged_attention_transformation
    from openvino.opset15 import scatter_nd_update
    from openvino.opset17 import grouped_matmul

__all__ = [
    "grouped_matmul",
    "infer",
    "op",
    "ov",
    "paged_attention_transformation",
    "parameter",
    "reports_memory",
    "scatter_nd_update",
]

P = ParamSpec("P")
T = TypeVar("T")
# CL_OUT_OF_RESOURCES is left out: the driver also reports it for an access out of bounds, and a retry may then hang.
_OUT_OF_MEMORY = re.compile(
    r"bad.alloc|Failed to allocate|Can not allocate|allocation failed|Exceeded max size|OUT_OF_(HOST|DEVICE)_MEMORY"
)


def reports_memory(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that OpenVINO's out-of-memory errors become `MemoryError`.

    OpenVINO raises `RuntimeError` for every failure, so these are recognised by their text.
    """

    @functools.wraps(function)
    def reporting(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            if found := _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError(found[0]) from error
            raise

    return reporting


def infer(request: Any, inputs: dict[str, Any]) -> None:
    """Run the request without copying: the inputs share the arrays' memory, and the outputs stay in the request."""
    for name, array in inputs.items():
        request.set_tensor(name, ov.Tensor(array, shared_memory=True))
    request.infer(share_outputs=True)


def parameter(name: str, shape: list[int], element_type: Any) -> Any:
    """Create a model input that a request can set by its name."""
    node = op.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node
