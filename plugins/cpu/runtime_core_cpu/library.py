"""Loads the compiled kernels. They are called through ctypes, which releases the GIL for each call."""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from pathlib import Path

from runtime_core.errors import Unavailable
from runtime_core_cpu.structs import Isa

_SIGNATURES = {  # each function's result and then its arguments, as native/threads.h and native/detection.c have them
    "usable_isa": (ctypes.POINTER(Isa), c_int),
    "ask_for_amx": (c_bool,),
    "threads_start": (c_void_p, c_int, c_char_p, c_int),
    "threads_stop": (None, c_void_p),
    "threads_jobs": (c_int64, c_void_p),
    "prefer_node": (c_bool, c_void_p, c_size_t, c_int),
}


@cache
def library() -> ctypes.CDLL:
    path = Path(__file__).with_name("_kernels.dll" if sys.platform == "win32" else "_kernels.so")
    if not path.exists():
        raise Unavailable("its kernels are not compiled", remedy="install the plugin with pip")
    loaded = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def instruction_sets() -> dict[str, Isa]:
    """The kernels of each instruction set that this CPU has, by name. The first is the default."""
    pointers = takewhile(bool, map(library().usable_isa, count()))  # a null pointer follows the last
    return {pointer[0].name.decode(): pointer[0] for pointer in pointers}
