"""Compiles native/ into a plain library for ctypes, so that one wheel serves every Python.

The compiler is $CC if that is set, and on Linux, `cc` if it is new enough. Otherwise pip fetches Zig's build of Clang,
so a user needs no compiler. With RUNTIME_CORE_WHEEL set to one of `ZIG_TARGETS`, Zig compiles for that system.
"""

import os
import platform
import shlex
import shutil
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
ZIG = "ziglang==0.17.1"
PROBES = {
    "x86_64": (["-mavxvnni", "-mamx-int8"], '__asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0; tilerelease");'),
    "aarch64": (["-march=armv8.2-a+i8mm+bf16"], '__asm__("smmla v0.4s, v0.16b, v0.16b");'),
}
# The compiler must not fuse or reorder arithmetic, or a sequence's results would depend on its batch.
FLAGS = "-std=gnu11 -O2 -g0 -D_GNU_SOURCE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fvisibility=hidden"


def cc_is_new_enough() -> bool:
    """Whether there is a `cc`, and both it and its assembler know the newest instructions that the kernels use."""
    if not shutil.which("cc"):
        return False
    command = ["cc", "-x", "c", "-c", "-o", os.devnull, "-"]
    flags, probe = PROBES.get(platform.machine(), ([], ""))
    return not subprocess.run([*command, *flags], input=probe, text=True, capture_output=True).returncode


def zig_wheel() -> str | None:
    """The system that Zig is to compile for, or None if the machine's own compiler is used."""
    if named := os.environ.get("RUNTIME_CORE_WHEEL"):
        if named not in ZIG_TARGETS:
            raise SystemExit(f"RUNTIME_CORE_WHEEL is {named!r}; choose from: {', '.join(ZIG_TARGETS)}")
        return named
    if "CC" in os.environ or (sys.platform == "linux" and cc_is_new_enough()):
        return None
    system = {"linux": "manylinux_2_17", "darwin": "macosx_11_0", "win32": "win"}.get(sys.platform)
    own = f"{system}_{platform.machine().lower()}"
    return own if own in ZIG_TARGETS else None


WHEEL = zig_wheel()
FOR_WINDOWS = (WHEEL or sys.platform).startswith("win")


def compiler() -> list[str]:
    if WHEEL:
        return [sys.executable, "-m", "ziglang", "cc", "-target", ZIG_TARGETS[WHEEL]]
    return shlex.split(os.environ.get("CC", "cc"))


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".dll" if FOR_WINDOWS else ".so")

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
        linked = [*objects, *([] if FOR_WINDOWS else ["-lm", "-lpthread"])]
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
    setup_requires=[ZIG] if WHEEL else [],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
