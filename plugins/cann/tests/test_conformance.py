"""The core's suite, on the stand-in. RUNTIME_CORE_TEST_EVERYTHING=1 runs it with every combination of options."""

from functools import cache
from itertools import product

import pytest

from runtime_core.graph import ops
from runtime_core.scheduler import choice
from tests.support.conformance import NATIVE_OPERATIONS, OPTIONAL_OPERATIONS, SIMPLE_OPERATIONS, assert_passes, cases

NATIVE = (*NATIVE_OPERATIONS, *SIMPLE_OPERATIONS, *OPTIONAL_OPERATIONS, ops.SpanAttention)
OPTIONS = {
    "pool": ["vmm", "priority", "buffer"],
    "graphs": ["on", "off"],
    "binding": ["pyacl", "ctypes"],
    "precision": ["f16", "bf16"],
}
# The first two have both bindings and both precisions. With the third they have every value of every option.
USUAL_SETTINGS = ["vmm-on-pyacl-f16", "buffer-on-ctypes-bf16", "priority-off-ctypes-f16"]

load_plugin_once = cache(choice.load_plugin)  # the devices are the same for every check


def repeats(name, setting):
    """The pool and graphs make no difference to how a weight type is read."""
    return setting not in (USUAL_SETTINGS[:2] if name.startswith("weights") else USUAL_SETTINGS)


@pytest.mark.parametrize(
    ("check", "setting"), cases(map("-".join, product(*OPTIONS.values())), repeats=repeats), ids=str
)
def test_conformance(check, setting, pyacl, monkeypatch):
    monkeypatch.setattr(choice, "load_plugin", load_plugin_once)
    assert_passes(check, "cann", native=NATIVE, backend_options=dict(zip(OPTIONS, setting.split("-"), strict=True)))
