"""Layers across devices, by hand and automatically."""

import numpy as np
import pytest

from runtime_core import LLM, DeviceError, OptionError, OutOfMemory, inspect
from runtime_core.backend import DeviceKind, GraphCache, host
from runtime_core.backend.discovery import load_plugins
from runtime_core.graph import ops
from runtime_core.scheduler.choice import rank_devices
from tests.support.probe import Probe
from tests.support.reference import load_reference, reference_logits
from tests.support.tiny import random_tokens, save_tiny

TOKENS = random_tokens(300)
SMALL = {"ctx_size": 320, "max_step_tokens": 16}
FIXED = 4 * 384 * 64 + 4 * 16 * (384 + 4 * 96)  # the embedding, and scratch
LAYER = 4 * 30_848 + (320 + 16) * 256  # its weights, and its KV in float32 with block 0


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def assert_right(deep):
    reference = load_reference(deep)

    def compare(llm, atol=1e-3):
        np.testing.assert_allclose(llm.logits(TOKENS), reference_logits(reference, TOKENS), atol=atol)
        prompts = [TOKENS[:70], TOKENS[5:9], TOKENS[9:42]]
        for prompt, result in zip(prompts, llm.generate_batch(prompts, max_tokens=9, ignore_eos=True), strict=True):
            logits = reference_logits(reference, prompt + result.token_ids)[len(prompt) - 1 : -1]
            np.testing.assert_allclose(logits[range(9), result.token_ids], logits.max(axis=1), atol=atol)

    return compare


@pytest.fixture
def card(install_plugin):
    """Installs a stand-in for a discrete card, which these tests alone let `auto` see."""

    def install(name="card", free=10**9, **changes):
        device = Probe()
        device.cache = GraphCache(max_bytes=0)
        settings = {"id": "0", "kind": DeviceKind.DISCRETE, "free_bytes": free, "automatic": True}
        install_plugin(name, **device.plugin(**settings | changes))
        return device

    return install


@pytest.fixture
def cpu():
    """The fastest that is installed."""
    return str(next(p for p in rank_devices(load_plugins()) if p.device.kind is DeviceKind.CPU))


@pytest.mark.parametrize("split", ["{}=1,probe", "probe=3,{}", "{}=1,probe=2,{}", "probe,{}", "probe=0, {} = 4"])
def test_a_split_by_hand_gives_the_same_answers(split, deep, assert_right, exact, probe):
    probe.block_size = 12
    with LLM(deep, **exact | {"device": split.replace("{}", exact["device"])}, max_step_tokens=50) as llm:
        assert_right(llm)


def test_the_parts_are_named_counted_and_obeyed(deep, probe, assert_right):
    probe.block_size, probe.max_sequences = 12, 1
    with LLM(deep, device="numpy=1,probe") as llm:
        assert_right(llm)
        stats = llm.stats()
    assert (llm.device, stats["kv"]["block_size"]) == ("numpy:CPU=1,probe:CPU=3", 48)
    used = [device["pool"]["used_bytes"] for device in stats["devices"].values()]
    assert (3 * used[0], sum(used)) == (used[1], stats["pool"]["used_bytes"])
    assert {len(step.past_lengths) for step in probe.steps} == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "numpy=5,probe"}, "places 5 layers, but the model has 4"),
        ({"device": "numpy=1,probe=2"}, "places 3 layers, but the model has 4"),
        ({"device": "numpy=-1,probe"}, "layer count of 'numpy' is -1"),
        ({"device": "numpy=half,probe"}, "layer count of 'numpy' is 'half'"),
        ({"device": "numpy=1,tpu"}, "no backend 'tpu'"),
        ({"device": "numpy=1,probe", "n_gpu_layers": 1}, "give only one"),
        ({"n_gpu_layers": -2}, "n_gpu_layers is -2"),
    ],
    ids=str,
)
def test_a_wrong_split(options, message, deep, probe):
    with pytest.raises((OptionError, DeviceError), match=message):
        LLM(deep, **options)


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "{}"), (1, "{}=3,card:0=1"), (4, "card:0"), (99, "card:0"), (-1, "card:0")]
)
def test_gpu_layers_are_the_last_ones(count, expected, deep, card, cpu):
    card()
    with LLM(deep, n_gpu_layers=count) as llm:
        assert llm.device == expected.format(cpu)


@pytest.mark.parametrize("count", [0, 2])
def test_gpu_layers_never_replace_a_named_cpu(count, deep, caplog):
    with LLM(deep, device="numpy", n_gpu_layers=count) as llm:
        assert (llm.device, "no GPU in use" in caplog.text) == ("numpy:CPU", count > 0)


def test_what_does_not_fit_moves_on_and_the_user_is_told(deep, card, cpu, assert_right, caplog):
    card("small", free=int((FIXED + 1.9 * LAYER) / 0.9)), card("large", free=int((FIXED + 2.9 * LAYER) / 0.9))
    expected = f"large:0=2,small:0=2,{cpu}=0"
    assert inspect(deep, device="auto")["fits"]
    with LLM(deep, **SMALL) as llm:
        assert llm.device == expected
        assert_right(llm, atol=0.05)
    assert f"free, so the model runs on {expected}" in caplog.text


@pytest.mark.parametrize(("short_by", "layers"), [(0, 2), (100, 1)])
@pytest.mark.parametrize(("block_size", "other_size", "tokens"), [(16, 16, 336), (256, 16, 768), (28, 48, 672)])
def test_a_card_keeps_room_for_its_own_kv_in_the_splits_blocks(
    block_size, other_size, tokens, short_by, layers, deep, card
):
    """`tokens` is 320 in whole blocks of the two sizes' common multiple, and block 0."""
    layer = 4 * 30_848 + tokens * 256
    card(free=int((FIXED + 2 * layer - short_by) / 0.9) + 2).block_size = block_size
    card("rest", kind=DeviceKind.INTEGRATED).block_size = other_size
    with LLM(deep, **SMALL) as llm:
        assert llm.device == f"card:0={layers},rest:0={4 - layers}"
        assert len(llm.generate(TOKENS, max_tokens=20, ignore_eos=True).token_ids) == 20


def test_inspect_gives_the_context_that_a_load_then_has(deep, card):
    card(free=3_100_000).block_size = 48
    largest = inspect(deep, device="card")["largest_context"]
    with LLM(deep, device="card") as llm:
        assert 0 < llm.ctx_size == largest < 1024


def test_an_integrated_gpu_passes_on_what_it_cannot_hold_and_pays_for_no_other_layers(deep, card, cpu):
    card(kind=DeviceKind.INTEGRATED, free=int((FIXED + 1.9 * LAYER) / 0.9))
    for device in ("auto", f"card=1,{cpu}"):
        with LLM(deep, device=device, **SMALL) as llm:
            assert llm.device == f"card:0=1,{cpu}=3"


@pytest.mark.parametrize("call", ["open_device", "load_graph"])
def test_auto_moves_past_a_broken_driver_but_a_named_device_fails(call, deep, card, cpu, caplog):
    def fail(*arguments):
        raise RuntimeError("driver fault")

    device = card()
    if call == "load_graph":
        device.record = fail
    else:
        device.cache.configure = fail
    with LLM(deep) as llm:
        assert (llm.device, "driver fault" in caplog.text) == (cpu, True)
    with pytest.raises(DeviceError, match="driver fault"):
        LLM(deep, device="card")


def test_planning_again_asks_no_device_twice_and_reads_a_first_release_error(deep, card, caplog):
    def busy():
        opened.append("busy")
        raise DeviceError("the card is busy; stop the other program")

    opened, asked = [], []
    card("busy", free=10**10).cache.configure = lambda *arguments: busy()
    small = card(free=int((FIXED + 3 * LAYER) / 0.9))
    small.block_size, small.refuses = 12, asked.append
    card("rest", kind=DeviceKind.INTEGRATED)
    assert inspect(deep, device="auto", ctx_size=320)["fits"]
    assert (opened, len(asked)) == (["busy"], len(set(asked)))
    with LLM(deep, **SMALL) as llm:
        assert llm.stats()["kv"]["block_size"] == 48  # which the first plan did not assume
    assert opened == ["busy"] * 2
    assert "the card is busy; card:0 has only" in caplog.text


def test_a_layer_with_an_unsupported_node_moves_whole(deep, card, cpu, assert_right, caplog):
    device = card()
    device.refuses = lambda node: node.name == "model.layers.1.mlp.act"
    with LLM(deep) as llm:
        assert llm.device == f"card:0=1,{cpu}=1,card:0=2"
        assert_right(llm, atol=0.05)
    assert "card:0 cannot run model.layers.1.mlp.act (SiLU)" in caplog.text
    assert (device.calls.count("load_graph"), device.calls.count("close program")) == (2, 2)


def test_a_named_device_that_is_too_small_is_refused_before_the_load(deep, card):
    device = card(free=300_000)
    with pytest.raises(OutOfMemory, match=r"need up to 674.2 KiB on card:0, which has 293.0 KiB free"):
        LLM(deep, device="card")
    assert not device.calls
    assert inspect(deep, device="card")["fits"] is False


def test_a_failed_load_closes_the_parts_before_it(deep, card, probe):
    card().refuses = lambda node: isinstance(node, ops.Input)
    with pytest.raises(DeviceError, match="cannot take over from another device"):
        LLM(deep, device="probe=2,card")
    assert probe.calls == ["load_graph", "close program"]


def test_the_context_gives_way_to_memory_and_to_the_largest_allocation(deep, card):
    card("small", free=1_500_000), card("fussy", largest_allocation=11 * 16 * 256)
    with LLM(deep, device="small", max_step_tokens=16) as small, LLM(deep, device="fussy") as fussy:
        room = 0.9 * 1_500_000 - 690_432 - 4 * 16 * (384 + 4 * 96)
        assert (small.ctx_size, fussy.ctx_size) == ((room // (16 * 1024) - 1) * 16, 160)


def test_backends_on_the_host_share_one_budget(deep, install_plugin):
    for name in ("one", "two"):
        (device := Probe()).cache = GraphCache(max_bytes=0)
        install_plugin(name, **device.plugin(free_bytes=1_500_000))
    with LLM(deep, device="one", max_step_tokens=16) as whole:
        alone = whole.ctx_size
    with LLM(deep, device="one,two", max_step_tokens=16) as split:
        assert alone - 64 <= split.ctx_size <= alone < 1024


def test_inspect_says_whether_a_model_fits_the_host(deep, monkeypatch):
    assert (inspect(deep)["fits"], inspect(deep)["largest_context"]) == (True, 1024)
    monkeypatch.setattr(host, "available_memory", lambda: 2_800_000)
    assert (inspect(deep)["fits"], inspect(deep)["largest_context"]) == (False, 501)
    assert inspect(deep, ctx_size=500)["fits"] is None  # the backend decides
