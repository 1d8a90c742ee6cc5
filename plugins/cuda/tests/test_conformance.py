"""The conformance suite on the emulation, with CUDA graphs and without."""

import pytest

from tests.support.conformance import NATIVE_OPERATIONS, assert_passes, cases

OPTIONS = {"replayed": {"graphs": "on"}, "not replayed": {"graphs": "off", "pool": "buffer"}}


def repeats(name, setting):
    """Weights are packed and read in one way, whatever the pool and whether or not a step is replayed."""
    return name.startswith("weights") and setting == "not replayed"


@pytest.mark.parametrize(("check", "setting"), cases(OPTIONS, repeats=repeats), ids=str)
def test_conformance(check, setting, machine):
    assert_passes(check, "cuda", native=NATIVE_OPERATIONS, backend_options=OPTIONS[setting], tolerance=0.002)
    if setting == "not replayed":
        assert machine.calls["streamBeginCapture"] == 0
