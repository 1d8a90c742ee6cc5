"""Runs the conformance suite on this project's own backends, which may refuse only what they say they do."""

import sys
from itertools import product
from unittest import SkipTest

import pytest

from runtime_core.graph import ops
from runtime_core.testing import CHECKS, Subject
from tests.support.sweeps import sweep

# Every plugin has kernels for these. A plugin's tests add the others that it must not decompose.
NATIVE_OPERATIONS = (
    *(ops.Embed, ops.Input, ops.Linear, ops.RMSNorm, ops.RoPE, ops.KVWrite, ops.Attention),
    *(ops.SiLU, ops.GELU, ops.Add, ops.Multiply, ops.Scale, ops.Softcap),
    *(ops.Concat, ops.PreviousRow, ops.SelectRows, ops.Argmax),
)
# These have decompositions, which are wasteful.
SIMPLE_OPERATIONS = (
    *(ops.LayerNorm, ops.Rotary, ops.Sigmoid, ops.ErfGELU, ops.ReLU, ops.Clamp),
    *(ops.AddColumns, ops.ScaleColumns, ops.GatherColumns),
)
# These have no decomposition. A backend that lacks them leaves their layers to another device.
EXPERT_OPERATIONS = (ops.SoftmaxRouter, ops.SigmoidRouter, ops.Experts)
RECURRENT_OPERATIONS = (ops.CausalConv, ops.GatedDelta)
FAMILY_OPERATIONS = (ops.SinkAttention, ops.ClampedExperts, ops.SquaredReLUExperts, ops.Mamba2)  # of one family each
OPTIONAL_OPERATIONS = EXPERT_OPERATIONS + RECURRENT_OPERATIONS + FAMILY_OPERATIONS


def assert_passes(check, device, *, native=NATIVE_OPERATIONS + OPTIONAL_OPERATIONS, **settings):
    """Run one check on a `Subject` with these settings. A check that skips itself fails the test.

    A check of an optional operation that is not in `native` must be refused, with the operation's name.
    """
    for lacking in (kind.__name__ for kind in OPTIONAL_OPERATIONS if kind not in native):
        if lacking in check.name.split():
            with pytest.raises(SkipTest, match=rf"cannot run y \({lacking}"):
                check(Subject(device, native=native, **settings))
            return
    try:
        check(Subject(device, native=native, **settings))
    except SkipTest as skip:
        if sys.platform != "linux" and "has no virtual memory" in str(skip):  # the host has it only on Linux
            raise
        pytest.fail(f"{check} was skipped: {skip}")


def cases(settings, *, repeats):
    """Pair each check with each setting, but leave the pairs for which `repeats` is true to the full sweep.

    `repeats(name, setting)` says that the setting cannot affect the check of that name, which another one runs.
    """
    pairs = list(product(CHECKS, settings))
    usually = [(check, setting) for check, setting in pairs if not repeats(check.name, setting)]
    assert {check for check, _ in usually} == set(CHECKS)
    return sweep(pairs, usually=usually)
