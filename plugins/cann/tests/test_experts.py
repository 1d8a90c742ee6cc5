"""What the conformance suite leaves out of experts: what they cost, and routers at their edges."""

import numpy as np
import pytest

from plugins.cann.tests.small_graphs import compared, decode, embed
from runtime_core.graph import ops
from runtime_core.testing.experts import experts
from runtime_core.testing.tiny import random_weight


def test_a_replay_multiplies_only_the_chosen_experts_and_reads_no_id_on_the_host(npu):
    counted = ("groups multiplied", "aclmdlRIExecuteAsync", "aclrtMemcpy", "operator launches")
    with compared(experts(count=20, active=4, width=64, hidden_width=96)) as pair:
        decode(pair, 3)
        before = [npu[name] for name in counted]
        decode(pair, 10)
        assert [npu[name] - was for name, was in zip(counted, before, strict=True)] == [10 * 4 * 3, 10, 20, 0]


@pytest.mark.parametrize(
    ("chip", "type_name", "stays"), [(910, "Q4_0", True), (950, "Q4_0", False), (910, "Q8_0", False)]
)
def test_experts_stay_quantised_where_the_grouped_product_allows(npu, caplog, chip, type_name, stays):
    npu["chip"], node = chip, experts((type_name,) * 3, width=64, hidden_width=96)
    with compared(node) as pair:
        pair.advance([9])
        stored = sum(weight.nbytes for weight in node.weights)
        assert pair.device.memory_needed([node]) == (stored if stays else 2 * 3 * 3 * 64 * 96)
    assert (f"these {type_name} weights as they are" in caplog.text) != stays


@pytest.mark.parametrize("kind", [ops.SoftmaxRouter, ops.SigmoidRouter])
def test_a_logit_that_is_not_finite_spoils_its_row_alone(npu, kind):
    bias = {"bias": random_weight("bias", 8, type_name="F32")} if kind is ops.SigmoidRouter else {}
    logits = ops.Add(name="logits", left=embed("z", 8), right=ops.Input(name="x", columns=8))
    with compared(kind(name="y", logits=logits, active=2, renormalise=True, **bias)) as pair:
        pair.advance([4])
        pair.last_step.inputs["x"][:3, 5] = np.nan, np.inf, -np.inf
        found = pair.scheduler.run(pair.last_step)["y"]
    assert np.isnan(found).tolist() == [[spoilt] * 8 for spoilt in (True, True, True, False)]
