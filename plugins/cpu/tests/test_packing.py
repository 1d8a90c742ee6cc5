"""A model runs from its file while its weights are packed in the background."""

import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest

from plugins.cpu.tests.test_arithmetic import loaded
from runtime_core import LLM, DeviceError
from runtime_core.backend import host_device
from runtime_core.graph import WEIGHT_TYPES, Weight, ops
from runtime_core.testing.tiny import random_tokens, write_tiny_model
from runtime_core_cpu import list_devices, packing
from tests.support.shapes import embed, linear

TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A Llama, so the rows of its queries and keys are reordered."""
    return write_tiny_model(tmp_path_factory.mktemp("packing") / "model.gguf", types=list(WEIGHT_TYPES)[::2])


@pytest.fixture
def allowance(monkeypatch):
    """A semaphore of the weights that the packer may begin. Every weight has several parts."""
    allowed, parts_of = threading.Semaphore(0), packing.parts_of

    def held_back(*arguments):
        assert threading.current_thread().name != "runtime-core packer" or allowed.acquire(timeout=60)
        return parts_of(*arguments)

    monkeypatch.setattr(packing, "BYTES_AT_ONCE", 5000)
    monkeypatch.setattr(packing, "parts_of", held_back)
    return allowed


def logits(llm):
    return llm.logits(TOKENS).tobytes() + llm.logits(TOKENS[:1]).tobytes()


def count_mapped(llm):
    operations = llm._worker.post(lambda engine: engine.scheduler.runners[0].program._operations).result()
    return len({matrix.panels for op in operations for matrix in (op.matrix, op.gate) if matrix.mapped})


@pytest.mark.parametrize("only_type", [None, "Q8_0", "Q4_0", "Q4_K", "F16", "BF16"])
def test_results_are_the_same_before_during_and_after(only_type, model, allowance, tmp_path):
    """In a single type, a gate runs together with its product, and for a while only one of the two is packed."""
    model = write_tiny_model(tmp_path / "model.gguf", types=[only_type]) if only_type else model
    with LLM(model, device="cpu", threads=2, backend_options={"packing": "at_load"}) as llm:
        assert count_mapped(llm) == 0
        expected = logits(llm)
    with LLM(model, device="cpu", threads=2) as llm:
        assert count_mapped(llm) == 16
        for _ in range(16):
            assert logits(llm) == expected
            allowance.release()
        llm.warm_up()
        assert count_mapped(llm) == 0
        assert logits(llm) == expected


def test_a_step_as_long_as_an_images_waits_for_the_packer(monkeypatch):
    pack_part = packing.pack_part
    monkeypatch.setattr(packing, "BYTES_AT_ONCE", 5000)
    monkeypatch.setattr(packing, "pack_part", lambda *arguments: time.sleep(0.01) or pack_part(*arguments))
    with loaded(linear("y", embed(64), 256), {}) as (run, program):
        run([1] * 1024)
        assert not any(op.matrix.mapped for op in program._operations)


def test_closing_stops_the_packer(model, monkeypatch):
    begun, resumed, pack_part, parts = threading.Event(), threading.Event(), packing.pack_part, []

    def slowly(*arguments):
        parts.append(pack_part(*arguments))
        begun.set()
        assert resumed.wait(60)

    def stop(packer, stop=packing.BackgroundPacker.stop):
        packer._stopping = True
        resumed.set()
        stop(packer)

    monkeypatch.setattr(packing, "BYTES_AT_ONCE", 5000)
    monkeypatch.setattr(packing, "pack_part", slowly)
    monkeypatch.setattr(packing.BackgroundPacker, "stop", stop)
    with LLM(model, device="cpu"):
        assert begun.wait(60)
    assert len(parts) == 1
    assert "runtime-core packer" not in [thread.name for thread in threading.enumerate()]


def test_memory_that_packing_will_take_is_not_offered_to_another_model(model, allowance, monkeypatch):
    host = host_device(priority=0)
    monkeypatch.setattr("runtime_core_cpu.host_device", lambda priority: host)
    with LLM(model, device="cpu") as llm:
        promised = host.free_bytes - list_devices()[0].free_bytes
        allowance.release(16)
        llm.warm_up()
        assert list_devices()[0].free_bytes == host.free_bytes
    assert promised == pytest.approx(model.stat().st_size, rel=0.05)


def test_a_failure_is_reported_and_the_model_goes_on_from_its_file(model, monkeypatch, caplog):
    with LLM(model, device="cpu", backend_options={"packing": "at_load"}) as llm:
        expected = logits(llm)
    monkeypatch.setattr(packing, "BYTES_AT_ONCE", 5000)
    monkeypatch.setattr(packing, "pack_part", Mock(side_effect=OSError("no pages")))
    with LLM(model, device="cpu") as llm:
        with pytest.raises(DeviceError, match=r"failed to warm up.*no pages"):
            llm.warm_up()
        assert logits(llm) == expected
    assert "packing the weights failed" in caplog.text


def test_a_weight_that_computes_its_rows_is_not_looked_for_in_a_file():
    values = np.arange(32 * 40, dtype=np.float32).reshape(32, 40)

    class Computed(Weight):
        def stored(self, rows=slice(None)):
            return values[rows].view(np.uint8)

    weight = Computed(name="x", type=WEIGHT_TYPES["F32"], shape=values.shape, storage=b"")
    with loaded(ops.Embed(name="x", table=weight), {}) as (run, _):
        np.testing.assert_array_equal(run(range(32)), values)
