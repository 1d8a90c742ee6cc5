"""The one place that imports OpenVINO, so that importing it sends nothing.

`import openvino` reports a usage event unless `openvino_telemetry` is missing. It is hidden for that moment,
which leaves the user's environment and opt-in settings as they are.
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

__all__ = ["infer", "op", "ov", "paged_attention_transformation", "parameter", "reports_memory"]

P = ParamSpec("P")
T = TypeVar("T")
# Not CL_OUT_OF_RESOURCES: the driver also says that for an access out of bounds, after which a retry may hang.
_OUT_OF_MEMORY = re.compile(
    r"bad.alloc|Failed to allocate|Can not allocate|allocation failed|Exceeded max size|OUT_OF_(HOST|DEVICE)_MEMORY"
)


def reports_memory(function: Callable[P, T]) -> Callable[P, T]:
    """OpenVINO raises one class for everything, so running out of memory is told by its text."""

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
    """The tensors share the arrays' memory, and the outputs stay the request's."""
    for name, array in inputs.items():
        request.set_tensor(name, ov.Tensor(array, shared_memory=True))
    request.infer(share_outputs=True)


def parameter(name: str, shape: list[int], element_type: Any) -> Any:
    """An input that a request finds by its name."""
    node = op.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node
