"""The paths that this CPU cannot run by itself, and its best one under the sanitizers."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from plugins.cpu.tests.remote import Remote
from plugins.cpu.tests.test_arithmetic import loaded
from plugins.cpu.tests.test_experts import compare_experts
from runtime_core.graph import WEIGHT_TYPES
from runtime_core.testing import CHECKS, Subject
from runtime_core_cpu.library import instruction_sets
from runtime_core_cpu.library import library as native_library
from runtime_core_cpu.structs import Isa
from tests.support.conformance import assert_passes
from tests.support.shapes import SHAPES, embed, linear
from tests.support.sweeps import EVERYTHING

TESTS = Path(__file__).parent
NATIVE = TESTS.parent / "native"
pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs Linux and GCC")


slow = pytest.mark.skipif(not EVERYTHING, reason="it is slow, so only `nox -s other_cpus` runs it")


def skip_if_native(name):
    if name in instruction_sets():
        pytest.skip("the other tests run it on this CPU")


def build(compiler, output, *arguments):
    flags = [
        "-std=gnu11",
        "-D_GNU_SOURCE",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-Wall",
        "-Werror",
        "-Wno-psabi",
    ]
    subprocess.run([*compiler, *flags, *arguments, NATIVE / "threads.c", "-lm", "-lpthread", "-o", output], check=True)
    return output


def check_the_kernels():
    """Every operation, type and odd shape, and one whole model. What is left out is slow and takes no other path."""
    wanted = (
        "operation",
        "model: a type",
        *(f"weights: {op} in {name}" for op in ("Embed", "Linear") for name in WEIGHT_TYPES),
    )
    for check in CHECKS:
        if check.name.startswith(wanted) and "long context" not in check.name:
            assert_passes(check, "cpu")
    for name, compare in SHAPES.items():
        if "long context" not in name or "300" in name:
            compare(Subject("cpu"))
    for type_name in WEIGHT_TYPES:
        compare_experts(Subject("cpu", backend_options={"experts": "mapped"}), type_name)
    for kv_type in ("q8_0", "f16"):
        SHAPES["a head of 20"](Subject("cpu", backend_options={"kv_type": kv_type}))
    SHAPES["a gate in Q8_0"](Subject("cpu", backend_options={"activations": "f32"}, tolerance=1e-5))
    SHAPES["a head of 40"](Subject("cpu", backend_options={"activations": "f32", "kv_type": "f32"}, tolerance=1e-5))


@pytest.mark.parametrize(
    ("name", "cpu", "compiler"),
    [
        ("neon", "neoverse-n1", "gcc"),
        pytest.param("neon_i8mm", "max", "gcc", marks=slow),
        pytest.param("neon_i8mm", "max", "zig", marks=slow),  # which compiles the wheels for Apple's CPUs
    ],
)
def test_arm_under_qemu(name, cpu, compiler, tmp_path, monkeypatch):
    skip_if_native(name)
    if not all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))):
        pytest.skip("it needs the packages gcc-aarch64-linux-gnu and qemu-user")
    command = ["aarch64-linux-gnu-gcc", "-O1", "-static"]
    if compiler == "zig":
        pytest.importorskip("ziglang")
        command = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-musl", "-O2"]
    # The other sets are left empty to save time. If detection preferred one of them, the program would crash.
    others = "".join(f"const char {each}[64];" for each in ("neon", "neon_i8mm", "plain") if each != name)
    (tmp_path / "others.c").write_text(others)
    sources = [TESTS / "serve.c", NATIVE / "detection.c", NATIVE / f"isa/{name}.c", tmp_path / "others.c"]
    program = build(command, tmp_path / "serve", *sources)
    with contextlib.closing(Remote(["qemu-aarch64", "-cpu", cpu, program], tmp_path / "memory")) as remote:
        monkeypatch.setattr("runtime_core_cpu.device.instruction_sets", lambda: {remote.name.decode(): remote})
        monkeypatch.setattr("runtime_core_cpu.device.host_allocator", lambda: remote)
        monkeypatch.setattr("runtime_core_cpu.packing.address_in_file", remote.copy_of)
        assert remote.name.decode() == name
        check_the_kernels()


def emulated(tmp_path, source, *headers):
    """The library of one file in isa/, with plain C in place of the intrinsics that these headers define."""
    if "avx2" not in instruction_sets():
        pytest.skip("the emulation needs AVX2")
    flags = ["-Og", "-shared", "-fPIC", "-mavx2", "-mfma", "-mf16c"]
    flags += [f"-include{TESTS}/emulated_{header}.h" for header in headers]
    return ctypes.CDLL(build(["gcc"], tmp_path / "emulated.so", *flags, NATIVE / f"isa/{source}.c"))


def use(monkeypatch, library, name):
    monkeypatch.setattr("runtime_core_cpu.device.instruction_sets", lambda: {name: Isa.in_dll(library, name)})


@slow
@pytest.mark.all_threads
def test_avx_vnni_with_its_intrinsics_emulated(tmp_path, monkeypatch):
    use(monkeypatch, emulated(tmp_path, "avx_vnni", "avx_vnni"), "avx_vnni")
    check_the_kernels()


@slow
@pytest.mark.all_threads
def test_avx512_and_amx_with_their_intrinsics_emulated(tmp_path, monkeypatch):
    library = emulated(tmp_path, "avx512_vnni", "avx512", "amx")
    use(monkeypatch, library, "amx")
    monkeypatch.setattr(native_library(), "ask_for_amx", lambda: True)
    check_the_kernels()
    for type_name, count in product(["Q8_0", "Q4_K", "Q6_K", "IQ2_XS", "IQ3_S"], [9, 16, 17, 32, 57]):
        results = set()
        for name in ("amx", "avx512_vnni"):
            use(monkeypatch, library, name)
            with loaded(linear("y", embed(512), 7 * 16, type_name), {}) as (run, _):
                results.add(run(range(count)).tobytes())
        assert len(results) == 1


_SANITIZED = """
import ctypes, sys
from plugins.cpu.tests import remote, test_other_builds
from runtime_core_cpu import device, structs

library, name = sys.argv[1:]
device.instruction_sets = lambda: {name: structs.Isa.in_dll(ctypes.CDLL(library), name)}
device.host_allocator = remote.ArrayAllocator
test_other_builds.check_the_kernels()
"""


@slow
def test_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    name = next(iter(instruction_sets()))
    source = "avx512_vnni" if name == "avx512_bf16" else name
    flags = ["-O1", "-DUNROLL=", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    library = build(["gcc"], tmp_path / "sanitized.so", *flags, NATIVE / f"isa/{source}.c")
    preloaded = [
        subprocess.check_output(["gcc", f"-print-file-name=lib{each}.so"], text=True) for each in ("asan", "stdc++")
    ]
    options = "detect_leaks=0:malloc_context_size=0"  # no stack trace for each of Python's allocations
    environment = os.environ | {"LD_PRELOAD": " ".join(map(str.strip, preloaded)), "ASAN_OPTIONS": options}
    subprocess.run([sys.executable, "-c", _SANITIZED, library, name], env=environment, cwd=TESTS.parents[2], check=True)
