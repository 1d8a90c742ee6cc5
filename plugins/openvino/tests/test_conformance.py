"""The conformance suite on the CPU device, by the dynamic route and by the static one."""

import pytest

from tests.support.conformance import assert_passes, cases


def repeats(name, shapes):
    """Both routes take weights in the same way."""
    return name.startswith("weights") and shapes == "static"


@pytest.mark.parametrize(("check", "shapes"), cases(["dynamic", "static"], repeats=repeats), ids=str)
def test_conformance(check, shapes):
    assert_passes(check, "openvino:CPU", backend_options={"shapes": shapes})
