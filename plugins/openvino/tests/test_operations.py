"""What the conformance suite leaves out of the simple operations."""

from dataclasses import replace

import numpy as np
import pytest

from runtime_core.graph import Graph, ops
from runtime_core.testing import Subject
from runtime_core.testing.pair import paired
from tests.support.shapes import embed, linear


@pytest.mark.parametrize("after_a_product", [False, True])
def test_a_nan_stays_one_in_relu_and_clamp(after_a_product):
    given = ops.Add(name="given", left=embed(32, "z"), right=ops.Input(name="x", columns=32))
    x, z = (linear(name, given, 32) if after_a_product else given for name in "ab")
    graph = Graph({"relu": ops.ReLU(name="relu", x=x), "clamp": ops.Clamp(name="clamp", x=z, low=-1, high=1)})
    with paired(Subject("openvino:CPU"), graph) as pair:
        pair.advance([2])
        pair.last_step.inputs["x"][0] = np.nan
        found = pair.scheduler.run(pair.last_step)
        for name in graph.outputs:
            assert np.isnan(found[name]).sum(axis=1).tolist() == [32, 0]


def test_an_input_may_lie_in_memory_column_by_column():
    x = ops.Add(name="y", left=embed(32), right=ops.Input(name="given", columns=32))
    with paired(Subject("openvino:CPU"), Graph({"y": x})) as pair:
        pair.advance([3])
        wanted = pair.scheduler.run(pair.last_step)["y"].copy()
        step = replace(pair.last_step, inputs={"given": np.asfortranarray(pair.last_step.inputs["given"])})
        np.testing.assert_array_equal(pair.runner.run(step)["y"], wanted)
