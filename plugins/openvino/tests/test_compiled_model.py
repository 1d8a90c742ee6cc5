"""What OpenVINO makes of our lowering. Its answers are checked by the core's tests, which run on every backend."""

from collections import Counter

import pytest

from runtime_core import LLM, OptionError, OutOfMemory
from runtime_core.testing import write_tiny_model
from runtime_core.testing.subject import expect_close
from runtime_core_openvino import kernel_caches
from runtime_core_openvino.vendor import ov
from tests.support.convert import quantised, write_gguf
from tests.support.processes import python
from tests.support.tiny import random_tokens, save_tiny


def runtime_nodes(llm):
    compiled = llm._worker.post(lambda engine: engine.scheduler.runners[0].program.compiled.model).result()
    return [(node.get_rt_info()["layerType"].astype(str), node) for node in compiled.get_runtime_model().get_ops()]


@pytest.mark.parametrize(("stored", "element"), [("Q4_0", "i4"), ("Q8_0", "i8"), ("Q5_1", "i8"), ("F16", "f16")])
def test_weights_stay_compressed_and_operations_are_fused(stored, element, tmp_path):
    folder = save_tiny(tmp_path, hidden_size=256, intermediate_size=512)
    file = write_gguf(folder, tmp_path / "model.gguf", encode=quantised(stored))
    with LLM(file, device="openvino:CPU") as llm:
        nodes = runtime_nodes(llm)
    products = [node.input(1) for kind, node in nodes if kind == "FullyConnected"]
    assert {weights.get_element_type().get_type_name() for weights in products if weights.get_shape()[1] >= 256} == {
        element
    }
    kinds = Counter(kind for kind, _ in nodes)
    assert (kinds["PagedAttention"], kinds["RoPE"], kinds["RMS"]) == (2, 4, 5)


needs_bfloat16 = pytest.mark.skipif(
    "BF16" not in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"), reason="this CPU has no bfloat16"
)


@needs_bfloat16
@pytest.mark.parametrize(("stored", "element"), [("Q4_0", "u4"), ("Q8_0", "u8"), ("Q4_1", "u4")])
def test_bfloat16_keeps_the_weights_compressed_and_the_logits_close(stored, element, tmp_path):
    folder = save_tiny(tmp_path, hidden_size=256, intermediate_size=512)
    file, tokens = write_gguf(folder, tmp_path / "model.gguf", encode=quantised(stored)), random_tokens(40)
    with LLM(file, device="openvino:CPU", backend_options={"cpu_precision": "bf16"}) as llm:
        products = [node for kind, node in runtime_nodes(llm) if kind == "FullyConnected"]
        found = llm.logits(tokens)
    assert ("bf16", element) in {tuple(x.input(i).get_element_type().get_type_name() for i in (0, 1)) for x in products}
    with LLM(file, device="numpy") as llm:
        expect_close(found, llm.logits(tokens), 0.08, "logits")


@needs_bfloat16
@pytest.mark.parametrize(("options", "cause"), [({}, "needs quantised"), ({"kv_type": "f32"}, "needs the defaults")])
def test_bfloat16_is_refused_where_it_would_be_the_coarsest_rounding(options, cause, tiny):
    with pytest.raises(OptionError, match=cause):
        LLM(tiny, device="openvino:CPU", backend_options={"cpu_precision": "bf16"} | options)


@pytest.mark.usefixtures("empty_cache")
def test_one_compile_serves_every_length(tiny, monkeypatch):
    kernel_caches.turn_off_process_wide_cache()  # it compiles a tiny model, once in a process
    compiles, compile_model = [], ov.Core.compile_model
    monkeypatch.setattr(ov.Core, "compile_model", lambda *arguments: compiles.append(1) or compile_model(*arguments))
    with LLM(tiny, device="openvino:CPU") as llm:
        llm.generate_batch([random_tokens(length) for length in (1, 33, 700)], max_tokens=9)
        llm.reset(ctx_size=100)
        llm.logits(random_tokens(77))
        assert len(compiles) == llm.stats()["graph_cache"]["compiles"] == 1


@pytest.mark.parametrize(("options", "value_bytes"), [({}, 2), ({"kv_type": "f32"}, 4)])
def test_kv_has_the_stated_precision(options, value_bytes, tiny):
    with LLM(tiny, device="openvino:CPU", backend_options=options) as llm:
        llm.logits([5])
        stats = llm.stats()
    layers, width = 2, 32
    assert stats["pool"]["used_bytes"] == (stats["kv"]["total_blocks"] + 1) * 32 * layers * 2 * width * value_bytes


@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_openvinos_own_lack_of_memory_climbs_the_ladder(shapes, tiny, monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("Exception from src/inference/src/cpp/infer_request.cpp:224:\nstd::bad_alloc")

    with LLM(tiny, device="openvino:CPU", backend_options={"shapes": shapes}) as llm:
        llm.logits([5])
        monkeypatch.setattr(ov.InferRequest, "infer", refuse)
        with pytest.raises(OutOfMemory):
            llm.logits([5])
        assert llm.stats()["graph_cache"]["evictions"] == 1


def test_an_illegal_option_lists_the_choices(tiny):
    with pytest.raises(OptionError, match="kv_type is 'u8'; choose from: f16, f32"):
        LLM(tiny, device="openvino:CPU", backend_options={"kv_type": "u8"})


def test_kernels_for_ever_new_lengths_do_not_pile_up(tmp_path):
    script = """
import os, sys, psutil
from runtime_core import LLM

with LLM(sys.argv[1], device="openvino:CPU", prefix_cache_tokens=0) as llm:
    for length in range(400, 0, -1):
        llm.logits([5] * length, last=1)
        if length in (300, 1):
            print(psutil.Process().memory_info().rss // 2**20)
print(sum("ONEDNN" in name for name in os.environ))
"""
    model = write_tiny_model(tmp_path / "tiny.gguf", types=["Q8_0"])
    warm, last, variables = map(int, python("-c", script, model, ONEDNN_PRIMITIVE_CACHE_CAPACITY=None).stdout.split())
    assert (last - warm < 20, variables) == (True, 0)
