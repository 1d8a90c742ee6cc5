"""Runs the real thread pool over work that only sleeps, so that a few cores can stand for many of any speed."""

import ctypes
import random
import statistics
import threading
import time
from collections.abc import Sequence

from runtime_core_cpu.library import library

_ITEMS = 896  # the panels of an 8B model's gate and up
_GRAIN = 2
_SECONDS_FOR_AN_ITEM = 0.01  # far longer than the system takes to wake a thread


def efficiency(speeds: Sequence[float], repeats: int = 5) -> float:
    """A job's time if every core were busy until its end, over its real time. Each thread has one of the speeds."""
    unassigned: list[float] = []
    speed_of: dict[int, float] = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    def work(job: object, first: int, end: int) -> None:
        if (thread := threading.get_native_id()) not in speed_of:
            speed_of[thread] = unassigned.pop()
        time.sleep((end - first) * _SECONDS_FOR_AN_ITEM / speed_of[thread])

    pool = library().threads_start(len(speeds), b"", 0)
    seconds = []
    for repeat in range(repeats):
        speed_of.clear()
        unassigned[:] = random.Random(repeat).sample(speeds, len(speeds))  # any core may be the first to claim work
        started = time.perf_counter()
        library().threads_run(ctypes.c_void_p(pool), work, None, _ITEMS, _GRAIN)
        seconds.append(time.perf_counter() - started)
    library().threads_stop(pool)
    return _ITEMS * _SECONDS_FOR_AN_ITEM / sum(speeds) / statistics.mean(seconds)
