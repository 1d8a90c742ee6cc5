"""The host's cores and memory, within the limits that affinity and cgroups set for this process."""

import contextlib
import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from runtime_core.backend.device import Device, DeviceKind

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def default_threads() -> int:
    """Count the physical cores that affinity and the cgroup quota allow. More threads would only slow each other."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    for group in _cgroups("cpu"):
        v1_files = group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        quota = _read_numbers(group / "cpu.max") or _read_numbers(*v1_files)
        if len(quota) == 2:
            limits.append(quota[0] // quota[1])
    return max(1, min(limits))


def host_device(*, priority: int) -> Device:
    """Describe the host's CPU as a `Device`, for a backend that runs on it."""
    return Device(
        id="CPU",
        name=_cpu_name(),
        kind=DeviceKind.CPU,
        total_bytes=min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory())]),
        free_bytes=available_memory(),
        priority=priority,
    )


def available_memory() -> int:
    """The bytes that this process can still allocate, counting cached file pages as free."""
    return max(0, min([int(psutil.virtual_memory().available), *(limit - used for limit, used in _cgroup_memory())]))


def trim_heap(ended_threads: int = 0) -> None:
    """Have glibc return freed memory to the system, which it otherwise keeps for later. Without glibc, do nothing.

    `malloc_trim` skips the free space at the end of a thread's heap, which can be 64 MB. So this first allocates all
    free space without touching it, and keeps only the last block: the former end is then in the middle, and is trimmed.

    A new thread takes over the heap of one that has ended. To reach the heaps of `ended_threads` such threads, this
    function runs again in a chain of as many new ones.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        libc = ctypes.CDLL(None)
        blocks = _fill_heap(libc)
        del blocks[:-1]
        if ended_threads:
            with contextlib.suppress(RuntimeError):  # no thread can be started, as when Python exits
                successor = threading.Thread(target=trim_heap, args=(ended_threads - 1,), daemon=True)
                successor.start()
                return successor.join()
        libc.malloc_trim(0)


class _HeapInfo(ctypes.Structure):
    """glibc's `mallinfo`, whose counts wrap around."""

    _fields_ = (("others", ctypes.c_int * 8), ("free_bytes", ctypes.c_int), ("end_bytes", ctypes.c_int))


def _fill_heap(libc: ctypes.CDLL) -> list[object]:
    """Allocate blocks until this thread's heap has no free space and must grow. The last block is then at its end."""
    libc.mallinfo.restype = _HeapInfo
    blocks: list[object] = []
    while True:
        before = libc.mallinfo().free_bytes
        blocks += [np.empty(100_000, np.uint8) for _ in range(100)]  # larger ones might be mapped outside the heap
        if ctypes.c_int(before - libc.mallinfo().free_bytes).value < 5_000_000:
            return blocks


def _cpu_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folders, v1 and v2, with their ancestors, since a limit on any of them applies."""
    for line in _read(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / folder for folder in (group, *group.parents))


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Yield the limit and the bytes in use of each cgroup that limits memory."""
    for group in _cgroups("memory"):
        if limit := _read_numbers(group / "memory.max") or _read_numbers(group / "memory.limit_in_bytes"):
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            yield limit[0], int(usage.get("anon") or usage.get("total_rss") or 0)


def _read_numbers(*paths: Path) -> list[int]:
    """Read the numbers in these files. The list is empty if they state no limit, which is written as "max" or -1."""
    words = " ".join(map(_read, paths)).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
