"""What the conformance suite leaves out: Ascend's limits, and the range of 16 bits."""

from dataclasses import fields
from unittest import SkipTest

import numpy as np
import pytest

from plugins.cann.tests.small_graphs import attention, compared, decode, embed
from runtime_core.graph import Graph, ops
from runtime_core.testing import Subject
from runtime_core.testing.support import require_support
from runtime_core.testing.tiny import random_weight
from runtime_core_cann.lowering import weights


def linear(type_name, rows=96, columns=64, spread=0.1):
    weight = random_weight("weight", rows, columns, type_name=type_name, spread=spread)
    return ops.Linear(name="y", x=embed(width=columns, type_name=type_name), weight=weight)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_a_large_head_is_split_and_stays_quantised(npu, caplog, type_name):
    head = linear(type_name, rows=65_539)
    with compared(head) as pair:
        before = npu["aclnnWeightQuantBatchMatmulV2"]
        pair.advance([3])
        assert npu["aclnnWeightQuantBatchMatmulV2"] - before == 2
        assert pair.runner.program.nbytes == pair.device.memory_needed([head, head.x])
        assert pair.device.memory_needed([head]) == head.weight.nbytes // 65_539 * 65_540  # padded to an even number
    assert not caplog.text


def test_an_odd_number_of_4_bit_rows(npu):
    with compared(linear("Q4_0", rows=7)) as pair:
        pair.advance([3])


@pytest.mark.parametrize("head_size", [8, 72, 100, 512])
def test_heads_are_padded_to_a_multiple_of_16(npu, head_size):
    with compared(attention(head_size)) as pair:
        pair.advance([130, 3])
        decode(pair, 3, sequences=2)


@pytest.mark.parametrize("chip", [910, 950])
def test_sinks_and_spans_share_a_cache_and_are_right_in_a_replay(npu, chip):
    npu["chip"], plain = chip, attention()
    shared = {each.name: getattr(plain, each.name) for each in fields(ops.BaseAttention)}
    with_sinks = ops.SinkAttention(**shared | {"name": "a"}, sinks=random_weight("sinks", 4, type_name="F32", mean=2))
    # The two sequences take turns to be a span, in steps of one layout.
    two_way = ops.Input(name="two_way", columns=1, from_positions=lambda at: np.float32(at // 3 % 2)[:, None])
    with_spans = ops.SpanAttention(**shared | {"name": "b"}, two_way=two_way)
    with compared(ops.Concat(name="y", left=with_sinks, right=with_spans)) as pair:
        pair.advance([3])
        for _ in range(4):
            pair.advance([3, 3])
        assert pair.device.cache.stats()["hits"] == 2
        assert len(pair.runner.program.block_bytes) == 2


def test_rows_that_are_joined_at_an_unaligned_column(npu):
    with compared(ops.Concat(name="y", left=embed(width=13), right=embed("z", 7))) as pair:
        pair.advance([3])


@pytest.mark.parametrize(
    ("type_name", "columns", "cost"), [("Q4_K", 256, "48.0 KiB in place of 13.5"), ("Q8_0", 32, "6.0 KiB in place of")]
)
def test_a_conversion_is_announced_with_its_cost(npu, caplog, type_name, columns, cost):
    node = linear(type_name, columns=columns)
    with compared(node) as pair:
        pair.advance([3])
        assert pair.runner.program.nbytes == pair.device.memory_needed([node, node.x])
        assert pair.device.memory_needed([node]) == 2 * 96 * columns
    assert f"{type_name} weights as they are, so they are converted to F16 and take {cost}" in caplog.text


def test_weights_are_uploaded_in_chunks(npu, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK", 7 * 64)
    for type_name in ("F16", "Q4_0"):
        with compared(linear(type_name)) as pair:
            pair.advance([3])


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_tied_head_shares_the_embeddings_memory(npu, precision):
    x = embed()
    with compared(ops.Linear(name="y", x=x, weight=x.table), precision=precision) as pair:
        pair.advance([3])
        assert pair.runner.program.nbytes == x.table.nbytes


def test_the_residual_stream_goes_beyond_float16(npu):
    large = embed(mean=40_000, spread=3_000)
    total = ops.Add(name="sum", left=large, right=large)
    gain = random_weight("gain", 64, type_name="F32", mean=1)
    with compared(ops.RMSNorm(name="y", x=total, gain=gain, epsilon=1e-6), precision="f16") as pair:
        decode(pair, 3)


def test_a_bf16_model_keeps_its_range_unless_told_otherwise(npu):
    node = linear("BF16", spread=30_000)
    with compared(node) as pair:
        decode(pair, 3)
    with pytest.raises(AssertionError, match="differs"), compared(node, precision="f16") as pair:
        decode(pair, 1)


class Unknown(ops.SiLU):
    pass


@pytest.mark.parametrize(
    "node",
    [
        attention(head_size=528),
        ops.RoPE(name="y", x=embed(width=896), frequencies=np.ones(448, np.float32)),
        Unknown(name="y", x=embed()),
    ],
    ids=repr,
)
def test_what_cann_cannot_do_is_refused(npu, node):
    with pytest.raises(SkipTest, match="cann:0 cannot run y"):
        require_support(Subject("cann"), Graph({"y": node}))
