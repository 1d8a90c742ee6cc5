import pytest

from runtime_core.testing import CHECKS, Subject


@pytest.mark.parametrize("shapes", ["dynamic", "static"])
@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_conformance(check, shapes):
    check(Subject("openvino:CPU", backend_options={"shapes": shapes}))
