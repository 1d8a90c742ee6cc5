"""Chips and toolkits differ in their operators."""

import pytest

from plugins.cann.tests.small_graphs import attention, compared, decode, embed
from runtime_core import LLM, DeviceError
from runtime_core.graph import ops
from runtime_core.testing.experts import experts

V2, V5 = "aclnnFusedInferAttentionScoreV2", "aclnnFusedInferAttentionScoreV5"


@pytest.mark.parametrize(
    ("npu", "setting", "wanted"),
    [("current", {}, V2), ("current", {"chip": 950}, V5), ("without V2", {"V5 serves every chip": 1}, V5)],
    indirect=["npu"],
    ids=str,
)
def test_attention_takes_the_version_that_the_chip_has(npu, setting, wanted):
    for name, value in setting.items():
        npu[name] = value
    before = {name: npu[name] for name in (V2, V5)}
    with compared(attention()) as pair:
        pair.advance([130, 5])
        decode(pair, 3, sequences=2)
    assert [name for name, count in before.items() if npu[name] > count] == [wanted]


@pytest.mark.parametrize("npu", ["without experts"], indirect=True)
def test_a_missing_operator_costs_only_the_nodes_that_need_it(npu, model, check_answer, caplog):
    with LLM(model, device="cann") as llm:
        check_answer(llm)
    assert "lacks" not in caplog.text
    with compared(ops.Sigmoid(name="y", x=embed())) as pair:
        pair.advance([3])
        assert not pair.runner.graph.find(ops.Sigmoid)  # it was decomposed
    with pytest.raises(DeviceError, match=r"cannot run y \(Experts"), compared(experts()):
        pass
    assert caplog.text.count("lacks aclnnGroupedMatmulV5, which y (Experts, F16) needs; upgrade") == 1


@pytest.mark.parametrize("npu", ["without experts"], indirect=True)
def test_a_950_never_falls_back_on_v2(npu, caplog):
    npu["chip"] = 950
    with pytest.raises(DeviceError, match=r"cannot run y \(Attention"), compared(attention()):
        pass
    assert f"lacks {V5}" in caplog.text
