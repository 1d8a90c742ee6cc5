"""Builds CUDA source for the CPU, and launches its kernels."""

import ctypes
import hashlib
import re
import subprocess
from pathlib import Path

import filelock

_EMULATION = Path(__file__).parent / "emulation"
_FLAGS = ["-std=c++17", "-O2", "-march=native", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
_FLAGS += ["-fcf-protection=none", "-fno-semantic-interposition", "-fpeel-loops"]
_TRAPS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
_ENTRY = re.compile(r"__global__ void __launch_bounds__\((\d+)[^)]*\)\s+(\w+)")
FAULTS = {
    1: "an illegal address",
    2: "a misaligned address or an index out of bounds",
    3: "threads that diverged",
    4: "a thread that never awaited its inputs",
}


class Fault(Exception):
    """What would stop a kernel on a GPU."""


class _Kernel(ctypes.Structure):
    _fields_ = (("call", ctypes.c_void_p), ("parameters", ctypes.c_char_p))


class Emulator:
    def __init__(self, kernels, folder):
        """`kernels` is a folder of source. The library is kept in `folder`, under a digest of all that went in."""
        sources = sorted(kernels.glob("*.cu"))
        entries = [entry for path in sources for entry in _ENTRY.findall(path.read_text())]
        self.most_threads = {name: int(threads) for threads, name in entries}
        inputs = b"".join(path.read_bytes() for path in sorted([*kernels.glob("*.cu*"), *_EMULATION.iterdir()]))
        library = folder / f"{hashlib.sha256(inputs + Path(__file__).read_bytes()).hexdigest()[:16]}.so"
        with filelock.FileLock(folder / "lock"):
            if not library.exists():
                lines = [f'#include "{path}"' for path in (*sources, "export.h")]
                lines += [f"EXPORT({name})" for name in self.most_threads]
                _build("\n".join(lines), kernels, library)
        self._library = ctypes.PyDLL(library)  # which keeps the GIL, since shared memory is static

    def parameters(self, name):
        """As NumPy spells types."""
        return _Kernel.in_dll(self._library, f"{name}_kernel").parameters.decode().split()

    def bind(self, name, grid, threads, arguments, *, shared_bytes=0, is_dependent=False):
        """A launch, with the arguments as they are now."""
        frozen = [ctypes.create_string_buffer(argument.tobytes()) for argument in arguments]
        addresses = (ctypes.c_void_p * len(frozen))(*map(ctypes.addressof, frozen))
        addresses.frozen = frozen
        kernel = ctypes.byref(_Kernel.in_dll(self._library, f"{name}_kernel"))
        return lambda: _check(self._library.launch(kernel, *grid, threads, addresses, shared_bytes, is_dependent), name)

    def copy(self, target, source, nbytes):
        _check(self._library.copy(ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(nbytes)), "a copy")


def _check(outcome, where):
    if outcome:
        raise Fault(f"{FAULTS[outcome]} in {where}")


def _build(source, kernels, library):
    compiled, includes = library.with_suffix(".o"), [f"-I{_EMULATION}", f"-I{kernels}"]
    subprocess.run(
        ["g++", *_FLAGS, *_TRAPS, *includes, "-c", "-xc++", "-", "-o", compiled], input=source.encode(), check=True
    )
    subprocess.run(["g++", *_FLAGS, "-shared", compiled, _EMULATION / "fibers.cpp", "-o", library], check=True)
