"""Recurrent layers: what the conformance suite does not ask of their slots, the disk cache, and static shapes."""

from dataclasses import replace

import numpy as np
import pytest

from runtime_core import DeviceError
from runtime_core.backend import Limits, host_view
from runtime_core.graph import Graph, Recurrence
from runtime_core.testing import Subject, pair
from runtime_core.testing.recurrent import RECURRENT_OPERATIONS, rolls_back
from runtime_core_openvino import kernel_caches
from runtime_core_openvino.vendor import ov
from tests.support.shapes import compare

CPU = "openvino:CPU"
each_operation = pytest.mark.parametrize("name", ["CausalConv", "GatedDelta", "Mamba2"])


@each_operation
def test_the_default_options_round_neither_the_state_nor_the_replayed_tokens(name):
    rolls_back(RECURRENT_OPERATIONS[name], Subject(CPU, tolerance=1e-5))


@each_operation
def test_slot_0_stands_for_zeros_even_if_it_holds_nan(name):
    with pair.paired(Subject(CPU), Graph({"y": RECURRENT_OPERATIONS[name]()})) as both:
        both.advance([3])
        for buffer, nbytes in both.runner.program.slot_bytes.items():
            host_view(both.runner.kv.state[buffer])[:nbytes] = 255
        both.advance([1, 2], tentative=2)
        both.advance([1, 1])


@each_operation
def test_sequences_may_share_a_source_and_replay_more_or_less_of_it(name):
    with pair.paired(Subject(CPU), Graph({"y": RECURRENT_OPERATIONS[name]()})) as both:
        both.advance([9, 9], tentative=3)
        both.advance([2, 2])
        step = both.last_step
        (source, _), targets, _, none = step.recurrence

        def run(*replayed):
            shared = Recurrence(np.int32([source, source]), targets, np.int32(replayed), none)
            return both.scheduler.run(replace(step, tokens=np.int32([5, 6, 5, 6]), recurrence=shared))["y"].copy()

        first, swapped = run(3, 1), run(1, 3)
    np.testing.assert_array_equal(first, swapped[[2, 3, 0, 1]])
    assert not np.allclose(first, swapped)


@each_operation
@pytest.mark.usefixtures("empty_cache")
def test_the_disk_cache_has_a_model_for_each_number_of_tentative_tokens(name, monkeypatch):
    kernel_caches.turn_off_process_wide_cache()  # it compiles a tiny model, once in a process
    compiles, compile_model = [], ov.Core.compile_model
    monkeypatch.setattr(ov.Core, "compile_model", lambda *given: compiles.append(1) or compile_model(*given))
    totals = []
    for tentative in (0, 2, 4, 0, 2):
        monkeypatch.setattr(pair, "_LIMITS", Limits(tokens=32, sequences=4, tentative=tentative))
        with pair.paired(Subject(CPU), Graph({"y": RECURRENT_OPERATIONS[name]()})) as both:
            for counts in ([7, 1], [1, 3], [1, 1]):
                both.advance(counts, tentative=tentative)
        totals.append(len(compiles))
    assert totals == [1, 2, 3, 3, 3]


@each_operation
def test_static_shapes_refuse_them(name):
    with pytest.raises(DeviceError, match=rf"cannot run y \({name}"):
        compare(Subject(CPU, backend_options={"shapes": "static"}), RECURRENT_OPERATIONS[name]())
