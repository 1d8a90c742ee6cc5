"""The conformance suite, which `runtime-core check` also runs. A plugin's tests take it up like this:

@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_conformance(check):
    check(Subject("mydevice"))
"""

from runtime_core.testing.subject import Subject
from runtime_core.testing.suite import CHECKS, Check, Outcome, run_checks
from runtime_core.testing.tiny import write_tiny_model

__all__ = ["CHECKS", "Check", "Outcome", "Subject", "run_checks", "write_tiny_model"]
