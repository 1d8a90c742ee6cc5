"""NVRTC itself, which needs no GPU."""

import re
import shutil

import pytest

from runtime_core.errors import DeviceError
from tests.support.sweeps import sweep

pytest.importorskip("cuda.bindings")
from runtime_core_cuda.vendor import compiler

SOURCE = "".join(path.read_text() for path in compiler.KERNELS.glob("*.cu"))
KERNELS = re.findall(r"__global__[^{]*?\)\s+(\w+)\(", SOURCE)


@pytest.mark.parametrize("architecture", sweep([75, 80, 90], usually=[90]))
def test_every_kernel_compiles_and_keeps_to_its_registers(architecture):
    binary, report = compiler.compile_kernels(architecture)
    found = re.findall(r"properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(KERNELS) > 10
    assert {name: (stack, spills) for name, stack, spills in found} == dict.fromkeys(KERNELS, ("0", "0"))
    assert binary.startswith(b"\x7fELF")
    assert "warning" not in report


@pytest.fixture
def few_kernels(tmp_path, monkeypatch):
    shutil.copytree(compiler.KERNELS, folder := tmp_path / "kernels", ignore=shutil.ignore_patterns("*.cu"))
    (folder / "one.cu").write_text(
        '#include "formulas.cuh"\nextern "C" __global__ void one(float* x) { *x = silu(*x); }'
    )
    monkeypatch.setattr(compiler, "KERNELS", folder)
    return folder


def test_a_binary_is_kept_on_disk_until_a_header_or_the_gpu_changes(few_kernels, empty_cache, monkeypatch):
    first = compiler.kernel_binary(80)
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "compile_kernels")
        assert compiler.kernel_binary(80) == first
    header = few_kernels / "formulas.cuh"
    header.write_text(header.read_text().replace("(1.0f + expf(-x))", "(2.0f + expf(-x))"))
    assert len({first, compiler.kernel_binary(80), compiler.kernel_binary(90)}) == len(empty_cache.entries()) == 3


def test_a_cache_that_is_turned_off_stays_empty_and_a_process_still_compiles_once(
    few_kernels, empty_cache, monkeypatch
):
    monkeypatch.setenv("RUNTIME_CORE_CACHE_BYTES", "0")
    assert compiler.kernel_binary(80).startswith(b"\x7fELF")
    monkeypatch.delattr(compiler, "compile_kernels")
    assert compiler.kernel_binary(80).startswith(b"\x7fELF")
    assert not empty_cache.folder.exists()


def test_what_cannot_be_compiled_is_an_error(few_kernels):
    with pytest.raises(DeviceError, match="cannot compile for sm_990; upgrade"):
        compiler.compile_kernels(990)
    (few_kernels / "one.cu").write_text("nonsense")
    with pytest.raises(DeviceError, match=r"one\.cu\(1\): error"):
        compiler.compile_kernels(80)
