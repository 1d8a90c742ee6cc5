"""The one place that imports OpenVINO, so that importing it sends nothing.

`import openvino` reports a usage event unless `openvino_telemetry` is missing. It is hidden for that moment,
which leaves the user's environment and opt-in settings as they are.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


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

__all__ = ["op", "ov", "paged_attention_transformation", "parameter"]


def parameter(name: str, shape: list[int], element_type: Any) -> Any:
    """An input that a request finds by its name."""
    node = op.parameter(shape, element_type, name=name)
    node.output(0).set_names({name})
    return node
