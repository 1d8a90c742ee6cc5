"""The paths that this CPU cannot run by itself, and its best one under the sanitizers."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from plugins.cpu.tests.remote import Remote
from plugins.cpu.tests.test_experts import compare_experts
from runtime_core.testing import CHECKS, Subject
from runtime_core_cpu.library import instruction_sets
from runtime_core_cpu.structs import Isa
from tests.support.conformance import assert_passes
from tests.support.shapes import KERNEL_TYPES, SHAPES

TESTS = Path(__file__).parent
NATIVE = TESTS.parent / "native"
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs Linux and GCC")


def build(compiler, output, *arguments):
    flags = [
        "-std=gnu11",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-Wall",
        "-Werror",
        "-Wno-psabi",
    ]
    subprocess.run([compiler, *flags, *arguments, NATIVE / "threads.c", "-lm", "-lpthread", "-o", output], check=True)
    return output


def check_the_kernels():
    """Every operation, type and odd shape, and one whole model. What is left out is slow and takes no other path."""
    wanted = (
        "operation",
        "model: a type",
        *(f"weights: {op} in {name}" for op in ("Embed", "Linear") for name in KERNEL_TYPES),
    )
    for check in CHECKS:
        if check.name.startswith(wanted) and "long context" not in check.name:
            assert_passes(check, "cpu")
    for name, compare in SHAPES.items():
        if "long context" not in name or "300" in name:
            compare(Subject("cpu"))
    for type_name in KERNEL_TYPES:
        compare_experts(Subject("cpu", backend_options={"experts": "mapped"}), type_name)
    SHAPES["a gate in Q8_0"](Subject("cpu", backend_options={"activations": "f32"}, tolerance=1e-5))
    SHAPES["a head of 40"](Subject("cpu", backend_options={"activations": "f32", "kv_type": "f32"}, tolerance=1e-5))


@pytest.mark.skipif("neon" in instruction_sets(), reason="the other tests run it on this CPU")
def test_neon_under_qemu(tmp_path, monkeypatch):
    if not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))):
        pytest.skip("it needs the packages gcc-aarch64-linux-gnu and qemu-user")
    sources = [TESTS / "serve.c", NATIVE / "library.c", NATIVE / "isa/neon.c", "-Dplain=neon"]
    program = build("aarch64-linux-gnu-gcc", tmp_path / "serve", "-O2", "-static", *sources)
    with contextlib.closing(Remote(["qemu-aarch64", "-cpu", "neoverse-n1", program], tmp_path / "memory")) as remote:
        monkeypatch.setattr("runtime_core_cpu.device.instruction_sets", lambda: {remote.name.decode(): remote})
        monkeypatch.setattr("runtime_core_cpu.device.host_allocator", lambda: remote)
        monkeypatch.setattr("runtime_core_cpu.storage._address_in_file", remote.copy_of)
        assert remote.name == b"neon"
        check_the_kernels()


@pytest.mark.skipif("avx512_vnni" in instruction_sets(), reason="the other tests run it on this CPU")
@pytest.mark.skipif("avx2" not in instruction_sets(), reason="the emulation needs AVX2")
@pytest.mark.all_threads
def test_avx512_vnni_with_its_intrinsics_emulated(tmp_path, monkeypatch):
    flags = ["-Og", "-shared", "-fPIC", "-mavx2", "-mfma", "-mf16c", "-include", TESTS / "avx512_on_avx2.h"]
    library = ctypes.CDLL(build("gcc", tmp_path / "avx512.so", *flags, NATIVE / "isa/avx512_vnni.c"))
    emulated = {"avx512_vnni": Isa.in_dll(library, "avx512_vnni")}
    monkeypatch.setattr("runtime_core_cpu.device.instruction_sets", lambda: emulated)
    check_the_kernels()


_SANITIZED = """
import ctypes, sys
from plugins.cpu.tests import remote, test_other_builds
from runtime_core_cpu import device, structs

library, name = sys.argv[1:]
device.instruction_sets = lambda: {name: structs.Isa.in_dll(ctypes.CDLL(library), name)}
device.host_allocator = remote.ArrayAllocator
test_other_builds.check_the_kernels()
"""


def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    name = next(iter(instruction_sets()))
    flags = ["-O1", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    library = build("gcc", tmp_path / "sanitized.so", *flags, NATIVE / f"isa/{name}.c")
    preloaded = [
        subprocess.check_output(["gcc", f"-print-file-name=lib{each}.so"], text=True) for each in ("asan", "stdc++")
    ]
    options = "detect_leaks=0:malloc_context_size=0"  # no stack trace for each of Python's allocations
    environment = os.environ | {"LD_PRELOAD": " ".join(map(str.strip, preloaded)), "ASAN_OPTIONS": options}
    subprocess.run([sys.executable, "-c", _SANITIZED, library, name], env=environment, cwd=TESTS.parents[2], check=True)
