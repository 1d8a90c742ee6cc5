"""The GPU's and the NPU's code, against stand-ins for their drivers. The CPU does the computing."""

import weakref
from unittest import SkipTest

import numpy as np
import pytest

from runtime_core import LLM, DeviceError, OutOfMemory, devices
from runtime_core.testing import CHECKS, Subject
from runtime_core.testing.experts import EXPERT_OPERATIONS
from runtime_core.testing.recurrent import RECURRENT_OPERATIONS
from runtime_core.testing.subject import expect_close
from runtime_core_openvino import hardware
from runtime_core_openvino.vendor import ov
from tests.support.conformance import assert_passes
from tests.support.families import FAMILIES
from tests.support.shapes import attention, compare
from tests.support.tiny import random_tokens, save_tiny

Type, Core = ov.properties.device.Type, ov.Core
GIB = 2**30


def card(kind, total, vendor="0x8086"):
    return {
        "DEVICE_TYPE": kind,
        "DEVICE_ARCHITECTURE": f"GPU: vendor={vendor} arch=v12.55.8",
        "GPU_DEVICE_TOTAL_MEM_SIZE": total * GIB,
        "GPU_DEVICE_MAX_ALLOC_MEM_SIZE": GIB,
        "GPU_MEMORY_STATISTICS": {"usm_host": 0},
    }


class Remote(ov.Tensor):
    """It starts full of NaN."""

    live = weakref.WeakSet()  # noqa: RUF012


class Region:
    """Copies as the GPU plugin does: between equal shapes, and never from another region."""

    def __init__(self, tensor, begin, end):
        assert isinstance(tensor, Remote)
        self._rows = tensor.data[tuple(map(slice, begin, end))]

    def copy_from(self, source):
        assert (source.data.shape, source.data.dtype) == (self._rows.shape, self._rows.dtype)
        self._rows[...] = source.data

    def copy_to(self, target):
        assert target.data.shape == self._rows.shape
        target.data[...] = self._rows


class Driver(Core):
    listed, configs, most_blocks = {}, [], None
    available_devices = property(lambda self: ["CPU", *self.listed])

    def get_property(self, device, name):
        if device == "CPU" or name == "SUPPORTED_PROPERTIES":
            return Core.get_property(self, "CPU", name) if device == "CPU" else ["FULL_DEVICE_NAME"]
        if self.listed[device] is None:
            raise RuntimeError("driver fault")
        return {"FULL_DEVICE_NAME": "stand-in", **self.listed[device]}[name]

    def compile_model(self, model, device, config):
        self.configs.append(config)
        kv_type = config.get("KV_CACHE_PRECISION", "f16")
        return Core.compile_model(
            self, model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": kv_type}
        )

    def get_default_context(self, device):
        return self

    def create_tensor(self, element, shape, properties):
        if self.most_blocks and shape[0] > self.most_blocks:
            raise RuntimeError("[GPU] Exceeded max size of memory allocation: Required 1 bytes")
        Remote.live.add(tensor := Remote(element, shape))
        tensor.data.view(np.uint8)[...] = 255
        return tensor


@pytest.fixture
def driver(monkeypatch):
    def with_the_cpus_blocks(self, *arguments, original=hardware.Hardware.__init__):
        original(self, *arguments)
        self.block_size = 32

    monkeypatch.setenv("RUNTIME_CORE_CACHE_BYTES", "0")
    monkeypatch.setattr(ov, "Core", Driver)
    monkeypatch.setattr(ov, "RemoteTensor", Region)
    monkeypatch.setattr(hardware.Hardware, "__init__", with_the_cpus_blocks)
    monkeypatch.setattr(Driver, "listed", {"GPU": card(Type.DISCRETE, 8)})
    monkeypatch.setattr(Driver, "configs", [])
    return Driver


def test_auto_goes_by_what_a_device_is_and_not_by_its_name(driver, caplog):
    driver.listed = {
        "GPU.0": card(Type.INTEGRATED, 16),
        "GPU.1": card(Type.DISCRETE, 8),
        "GPU.2": card(Type.DISCRETE, 24, vendor="0x10de"),
        "GPU.3": None,
        "NPU": {"NPU_DEVICE_TOTAL_MEM_SIZE": GIB, "NPU_DEVICE_ALLOC_MEM_SIZE": 0},
    }
    for expected in ("GPU.1", "GPU.0"):
        assert devices()["auto"] == f"openvino:{expected}"
        del driver.listed[expected]
    assert devices()["auto"].endswith(":CPU")
    assert "openvino:GPU.3 is left out" in caplog.text


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("check", [c for c in CHECKS if c.name.startswith(("stale", "growth", "leaks"))], ids=str)
def test_kv_in_remote_tensors(check):
    if check.name.endswith("vmm"):
        with pytest.raises(SkipTest, match="has no virtual memory"):
            check(Subject("openvino:GPU"))
    else:
        assert_passes(check, "openvino:GPU")
    assert not Remote.live


def test_a_full_gpu_fails_only_the_request_that_needs_more(driver, tiny, monkeypatch):
    monkeypatch.setattr(driver, "most_blocks", 10)
    with LLM(tiny, device="openvino:GPU") as llm:
        with pytest.raises(OutOfMemory, match="KV of 600 tokens"):
            llm.logits(random_tokens(600))
        assert np.isfinite(llm.logits(random_tokens(200))).all()
        assert len(Remote.live) == 4
    assert {"INFERENCE_PRECISION_HINT": "f16", "KV_CACHE_PRECISION": "f16"}.items() <= driver.configs[0].items()


@pytest.mark.parametrize(
    ("family", "options", "wanted"),
    [
        ("Gemma 3", {}, ("f32", "f32")),
        ("Gemma 3", {"kv_type": "f16"}, ("f32", "f16")),
        ("Gemma 3", {"precision": "f16"}, ("f16", "f16")),
        ("OLMo 2", {}, ("f16", "f16")),  # it has norms on its layers' outputs too
        ("OLMo 2", {"precision": "f32"}, ("f32", "f32")),
    ],
    ids=str,
)
def test_a_gpu_computes_gemma_3_in_float32(driver, tmp_path, family, options, wanted):
    pytest.importorskip("transformers")
    from tests.support.reference import load_reference, reference_logits

    model, tokens = save_tiny(tmp_path, **FAMILIES[family]), random_tokens(40)
    with LLM(model, device="openvino:GPU", ctx_size=256, backend_options=options) as llm:
        expect_close(llm.logits(tokens), reference_logits(load_reference(model), tokens), 0.02, "logits")
    assert [(each["INFERENCE_PRECISION_HINT"], each["KV_CACHE_PRECISION"]) for each in driver.configs] == [wanted]


def test_the_npu_takes_the_static_route_when_named(driver, tiny):
    driver.listed = {"NPU": {"NPU_DEVICE_TOTAL_MEM_SIZE": GIB, "NPU_DEVICE_ALLOC_MEM_SIZE": 0}}
    with LLM(tiny, device="openvino:NPU") as llm:
        llm.generate([5, 6], max_tokens=3, ignore_eos=True)
    assert [set(config) for config in driver.configs] == [
        {"INFERENCE_PRECISION_HINT", "NPU_COMPILATION_MODE_PARAMS"}
    ] * 2


@pytest.mark.usefixtures("driver")
def test_a_gpu_refuses_attention_that_is_not_causal():
    with pytest.raises(DeviceError, match=r"cannot run y \(Attention\)"):
        compare(Subject("openvino:GPU"), attention(16, 2, 1, causal=False))


@pytest.mark.parametrize("device", ["GPU", "NPU"])
@pytest.mark.parametrize(
    "operation", ["SoftmaxRouter", "SigmoidRouter", "Experts", "ClampedExperts", "CausalConv", "GatedDelta", "Mamba2"]
)
def test_an_accelerator_refuses_experts_routers_and_recurrent_operations(operation, device, driver):
    driver.listed["NPU"] = {"NPU_DEVICE_TOTAL_MEM_SIZE": GIB, "NPU_DEVICE_ALLOC_MEM_SIZE": 0}
    with pytest.raises(DeviceError, match=rf"cannot run y \({operation}"):
        compare(Subject(f"openvino:{device}"), (EXPERT_OPERATIONS | RECURRENT_OPERATIONS)[operation]())
