"""The conformance suite and the odd shapes, on every instruction set that this CPU has."""

from itertools import product

import pytest

from plugins.cpu.tests.test_arithmetic import DISTINCT_SETS
from runtime_core.graph import Node, ops
from runtime_core.testing import Subject
from tests.support.conformance import assert_passes, cases
from tests.support.shapes import SHAPES

pytestmark = pytest.mark.all_threads

BEST = DISTINCT_SETS[0]
# Checks of the caches and of bookkeeping, which is Python that every instruction set shares.
BOOKKEEPING = ("model: lookalikes", "stale buffers", "eviction", "keys", "leaks")
# Only the abstract bases, a whole model in one node, and a factor that the host computes are not the kernels' business.
NATIVE = {kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, Node)}
NATIVE -= {Node, ops.BaseAttention, ops.BaseExperts, ops.Recurrent, ops.Opaque, ops.ScaleByPosition}


def repeats(name, setting):
    instructions, numbers = setting
    if not name.startswith(("operation", "weights")):
        return instructions != BEST and name.startswith(BOOKKEEPING)
    if instructions == "avx512" != BEST and numbers == "exact":
        return True  # it differs from the best set only in products that round
    if name.startswith("weights: Experts"):  # the products are `Linear`'s, and test_experts.py runs each type
        return instructions != BEST or numbers == "exact"
    # Only products round their input, and only KV is stored in 16 bits. The exact run of the rest is the stricter.
    return numbers == "rounded" and not any(kind in name for kind in ("Linear", "Attention", "Experts"))


def has_a_tolerance(check, setting):
    """Five digits are promised for one operation, and not for a whole model."""
    return setting[1] == "rounded" or check.name.startswith(("operation", "weights"))


CASES = cases(list(product(DISTINCT_SETS, ["rounded", "exact"])), repeats=repeats)


@pytest.mark.parametrize(
    ("check", "instructions", "numbers"),
    [(check, *setting) for check, setting in CASES if has_a_tolerance(check, setting)],
    ids=str,
)
def test_conformance(check, instructions, numbers):
    """With rounding turned off, an operation gives NumPy's result to five digits."""
    options = {"instructions": instructions}
    if numbers == "rounded":
        assert_passes(check, "cpu", native=NATIVE, backend_options=options)
    else:
        options |= {"activations": "f32", "kv_type": "f32"}
        assert_passes(check, "cpu", native=NATIVE, backend_options=options, tolerance=1e-5)


@pytest.mark.parametrize("instructions", DISTINCT_SETS)
@pytest.mark.parametrize("name", SHAPES)
def test_a_shape(name, instructions):
    SHAPES[name](Subject("cpu", backend_options={"instructions": instructions}))
