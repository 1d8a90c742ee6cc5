"""Compiles native/ into a plain library for ctypes, so that one wheel serves every Python.

The compiler is $CC, or else `cc`. If RUNTIME_CORE_WHEEL names one of `ZIG_TARGETS`, the `ziglang` package compiles for
that system, from any other. It also compiles on Windows, where Microsoft's compiler lacks GCC's vector types.
"""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ZIG_TARGETS = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "macosx_11_0_x86_64": "x86_64-macos.11.0",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
WHEEL = os.environ.get("RUNTIME_CORE_WHEEL") or ("win_amd64" if sys.platform == "win32" else None)
# The compiler must not fuse or reorder arithmetic, or a sequence's results would depend on its batch.
FLAGS = "-std=gnu11 -O2 -g0 -D_GNU_SOURCE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fvisibility=hidden"


def compiler() -> list[str]:
    if WHEEL is None:
        return shlex.split(os.environ.get("CC", "cc"))
    if WHEEL not in ZIG_TARGETS:
        raise SystemExit(f"RUNTIME_CORE_WHEEL is {WHEEL!r}; choose from: {', '.join(ZIG_TARGETS)}")
    return [sys.executable, "-m", "ziglang", "cc", "-target", ZIG_TARGETS[WHEEL]]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".dll" if WHEEL == "win_amd64" else ".so")

    def run(self) -> None:
        """Compile the sources side by side, since each instruction set takes a while."""
        (extension,) = self.extensions
        library = Path(self.build_lib, self.get_ext_filename(extension.name))
        objects = [Path(self.build_temp, source).with_suffix(".o") for source in extension.sources]
        for path in (library, *objects):
            path.parent.mkdir(parents=True, exist_ok=True)
        compile_one = [*compiler(), *FLAGS.split(), *shlex.split(os.environ.get("CFLAGS", "")), "-fPIC", "-c"]
        commands = [[*compile_one, source, "-o", out] for source, out in zip(extension.sources, objects, strict=True)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(subprocess.check_call, commands))
        linked = [*objects, *([] if WHEEL == "win_amd64" else ["-lm", "-lpthread"])]
        self._link(linked, library)
        if self.inplace:
            self.copy_extensions_to_source()

    def _link(self, inputs: list[Path | str], library: Path) -> None:
        """Link in the scratch folder, which keeps a linker's by-products out of the wheel."""
        linked = Path(self.build_temp, library.name)
        subprocess.check_call([*compiler(), "-shared", *inputs, "-o", linked])
        self.copy_file(str(linked), str(library))


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", WHEEL or super().get_tag()[2]


setup(
    ext_modules=[
        Extension("runtime_core_cpu._kernels", sorted(path.as_posix() for path in Path("native").rglob("*.c")))
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
