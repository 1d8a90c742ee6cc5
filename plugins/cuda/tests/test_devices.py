"""Finding GPUs, using several, and running out of their memory."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from plugins.cuda.tests.standin.machine import INVALID_VALUE, Card
from runtime_core import LLM
from runtime_core.backend.discovery import load_plugin
from runtime_core.errors import DeviceError, Error, OptionError
from runtime_core.testing import write_tiny_model
from runtime_core.testing.tiny import random_tokens
from runtime_core_cuda.vendor import requirements

PROMPT, GREEDY = random_tokens(40), {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def answer(narrow):
    with LLM(narrow, device="numpy") as llm:
        return llm.generate(PROMPT, **GREEDY).token_ids


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "runtime_core", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.skipif(requirements._driver_version() > 0, reason="this machine has NVIDIA's driver")
def test_without_a_driver_auto_moves_on_and_naming_cuda_is_one_line(narrow):
    assert "NVIDIA's driver" in json.dumps(json.loads(command("devices", "--json").stdout))
    assert command("run", narrow, "-p", "ab", "--raw", "-n", "2").returncode == 0
    named = command("run", narrow, "-p", "ab", "--raw", "--device", "cuda")
    assert (named.returncode, named.stdout, named.stderr.count("\n")) == (1, "", 1)
    assert "NVIDIA's driver" in named.stderr


@pytest.mark.parametrize(
    ("version", "words"), [(0, "nor can NVIDIA's driver"), (12080, "cuda[cuda12]"), (13010, "cuda[cuda13]")]
)
def test_without_cupy_the_extra_that_suits_the_driver_is_named(version, words, monkeypatch):
    monkeypatch.setattr(requirements, "find_spec", lambda name: name != "cupy" and importlib.util.find_spec(name))
    monkeypatch.setattr(requirements, "_driver_version", lambda: version)
    assert load_plugin("cuda").problem.startswith("CuPy ")
    assert words in load_plugin("cuda").problem


def test_two_builds_of_cupy_are_noticed(machine, tmp_path, monkeypatch):
    for major in (12, 13):
        (info := tmp_path / f"cupy_cuda{major}x-14.2.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: cupy-cuda{major}x\nVersion: 14.2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "overwritten each other" in load_plugin("cuda").problem


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cards": []}, "sees no GPU"),
        ({"cards": [Card(capability=(6, 1))]}, "compute capability 6.1, and 7.5 is needed"),
        ({"cards": [Card(busy=True)]}, "cannot be opened"),
        ({"driver_version": 11080}, "driver is for CUDA 11"),
        ({"driver_version": 12080}, "this CuPy is for CUDA 13, and the driver for CUDA 12"),
    ],
)
def test_each_reason_is_named(settings, words, machine, monkeypatch):
    monkeypatch.setattr("cupy.cuda.driver.get_build_version", lambda: 13000)
    vars(machine).update(settings)
    assert words in load_plugin("cuda").problem


def test_an_nvrtc_that_is_newer_than_the_driver_is_named(machine, monkeypatch):
    machine.driver_version = 12080
    monkeypatch.setattr("cupy.cuda.driver.get_build_version", lambda: 12090)
    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", lambda: (0, 13, 0))
    assert "NVRTC 13 is installed, and the driver is for CUDA 12" in load_plugin("cuda").problem


def test_auto_takes_the_usable_gpu_with_the_most_memory(machine, narrow, answer):
    machine.cards = [Card(capability=(6, 1), capacity=2**33), Card(), Card(capacity=2**31, capability=(7, 5))]
    with LLM(narrow) as llm:
        assert llm.device == "cuda:2"
        assert llm.generate(PROMPT, **GREEDY).token_ids == answer


@pytest.mark.parametrize("device", ["cuda:0,cuda:1", "cuda:1=1,numpy", "numpy=1,cuda:0"])
def test_layers_split_across_devices(device, machine, narrow, answer):
    machine.cards = [Card(), Card(capability=(8, 0), virtual_memory=False)]
    with LLM(narrow, device=device) as llm:
        assert llm.generate(PROMPT, **GREEDY).token_ids == answer
        stats = llm.stats()["devices"]
    assert all(stats[name]["graph_cache"]["hits"] >= 3 for name in stats)
    assert len(stats) == 2


def test_a_gpu_without_virtual_memory_has_the_other_pools(machine, narrow):
    machine.cards[0].virtual_memory = False
    with pytest.raises(OptionError, match="buffer, priority"):
        LLM(narrow, device="cuda", backend_options={"pool": "vmm"})


@pytest.mark.parametrize(
    ("pool", "call"),
    [("vmm", call) for call in ("cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "load")]
    + [
        ("buffer", call)
        for call in ("malloc", "hostAlloc", "memcpyAsync", "launch", "graphLaunch", "create", "cuLaunchKernelEx")
    ],
)
def test_a_failure_at_any_point_ends_in_the_answer_or_an_error_and_leaks_nothing(pool, call, machine, narrow, answer):
    def ask():
        with LLM(narrow, device="cuda", backend_options={"pool": pool}) as llm:
            return llm.generate(PROMPT, **GREEDY).token_ids

    assert ask() == answer
    assert machine.calls[call] > 0  # or no failure below would ever happen
    for after in np.unique(np.linspace(0, machine.calls[call] - 1, 4).astype(int)).tolist():
        for times in (1, 1000):
            machine.fail(call, after=after, times=times)
            try:
                outcome = ask()
            except Error as error:
                outcome = str(error)
            assert outcome == answer or "memory" in outcome
            assert machine.leaks() == []


def test_a_failure_in_cublas_is_an_error(machine, tmp_path):
    with LLM(write_tiny_model(tmp_path / "model.gguf", width=32), device="cuda") as llm:
        machine.fail("gemmEx", times=1000)
        with pytest.raises(Error, match="memory"):
            llm.logits([5] * 130)


def test_a_failed_step_harms_no_later_one(machine, narrow, answer):
    with LLM(narrow, device="cuda") as llm:
        machine.fail("launch", INVALID_VALUE, after=5)
        with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
            llm.generate(random_tokens(9), **GREEDY)
        assert llm.generate(PROMPT, **GREEDY).token_ids == answer
