"""The conformance suite on the CPU device, by the dynamic route and by the static one."""

import pytest

from runtime_core.graph import ops
from tests.support.conformance import NATIVE_OPERATIONS, OPTIONAL_OPERATIONS, SIMPLE_OPERATIONS, assert_passes, cases


def repeats(name, shapes):
    """Both routes take weights in the same way."""
    return name.startswith("weights") and shapes == "static"


@pytest.mark.parametrize(("check", "shapes"), cases(["dynamic", "static"], repeats=repeats), ids=str)
def test_conformance(check, shapes):
    native = (*NATIVE_OPERATIONS, *SIMPLE_OPERATIONS, *OPTIONAL_OPERATIONS, ops.SpanAttention)
    if shapes == "static":
        native = tuple(kind for kind in native if not issubclass(kind, ops.Recurrent | ops.SpanAttention))
    assert_passes(check, "openvino:CPU", native=native, backend_options={"shapes": shapes})
