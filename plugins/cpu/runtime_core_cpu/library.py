"""Loads the compiled kernels. They are called through ctypes, which releases the GIL for each call."""

import ctypes
from functools import cache
from importlib.util import find_spec
from itertools import count, takewhile

from runtime_core.errors import DeviceError, Unavailable
from runtime_core_cpu.structs import Isa


def load_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.usable_isa.restype = ctypes.POINTER(Isa)
    library.start_threads.restype = ctypes.c_void_p
    library.stop_threads.argtypes = [ctypes.c_void_p]
    library.stop_threads.restype = None
    return library


@cache
def _library() -> ctypes.CDLL:
    found = find_spec("runtime_core_cpu._kernels")
    if found is None or found.origin is None:
        raise Unavailable(
            "its kernels are not compiled", remedy="install the plugin with pip, which needs GCC or Clang"
        )
    return load_library(found.origin)


def instruction_sets() -> dict[str, Isa]:
    """The kernels of each instruction set that this CPU has, by name, best first."""
    pointers = takewhile(bool, map(_library().usable_isa, count()))  # a null pointer follows the last
    return {pointer[0].name.decode(): pointer[0] for pointer in pointers}


class Threads:
    """The native thread pool. Its threads sleep when there is no work."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.handle = _library().start_threads(count)
        if not self.handle:
            raise DeviceError(f"the system refused to start {count} threads", remedy="ask for fewer")

    def close(self) -> None:
        _library().stop_threads(self.handle)
