"""The conformance suite on the emulation, with CUDA graphs and without."""

import pytest

from runtime_core.graph import ops
from tests.support.conformance import assert_passes, cases

OPTIONS = {"replayed": {"graphs": "on"}, "not replayed": {"graphs": "off", "pool": "buffer"}}
DECOMPOSED = (ops.ScaleByPosition, ops.LoRA)
NATIVE = tuple(kind for kind in vars(ops).values() if isinstance(kind, type) and kind not in DECOMPOSED)


def repeats(name, setting):
    """Weights are packed and read in one way, whatever the pool and whether or not a step is replayed."""
    return name.startswith("weights") and setting == "not replayed"


@pytest.mark.parametrize(("check", "setting"), cases(OPTIONS, repeats=repeats), ids=str)
def test_conformance(check, setting, machine):
    tolerance = 0.008 if "BF16" in check.name else 0.002  # a product of BF16 weights rounds its input to BF16 too
    assert_passes(check, "cuda", native=NATIVE, backend_options=OPTIONS[setting], tolerance=tolerance)
    if setting == "not replayed":
        assert machine.calls["streamBeginCapture"] == 0
