"""The conformance suite on the CPU device, by the dynamic route and by the static one."""

import pytest

from runtime_core.graph import ops
from tests.support.conformance import EXPERT_OPERATIONS, NATIVE_OPERATIONS, RECURRENT_OPERATIONS, assert_passes, cases


def repeats(name, shapes):
    """Both routes take weights in the same way."""
    return name.startswith("weights") and shapes == "static"


@pytest.mark.parametrize(("check", "shapes"), cases(["dynamic", "static"], repeats=repeats), ids=str)
def test_conformance(check, shapes):
    native = (
        *NATIVE_OPERATIONS,
        *EXPERT_OPERATIONS,
        ops.Sigmoid,
        *(RECURRENT_OPERATIONS if shapes == "dynamic" else ()),
    )
    assert_passes(check, "openvino:CPU", native=native, backend_options={"shapes": shapes})
