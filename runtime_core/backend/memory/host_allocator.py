"""The allocator for the host's memory, through mmap.

A handle is an `mmap` object, which NumPy views keep alive. So a view that outlives its buffer reads stale bytes, but
cannot crash the process.
"""

import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend.host import available_memory
from runtime_core.backend.memory.allocator import Allocator, Buffer, VirtualAllocator
from runtime_core.backend.memory.strategy import round_up
from runtime_core.errors import OutOfMemory, format_bytes

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on


def host_allocator() -> Allocator:
    """Return an allocator for the host.

    On Linux it is a `VirtualAllocator`, since there dropped pages read as zero and reserved ones cost nothing.
    """
    return _LinuxAllocator() if sys.platform == "linux" else _HostAllocator()


def host_view(buffer: Buffer) -> NDArray[np.uint8]:
    """View the bytes of a buffer from `host_allocator` as an array."""
    return np.frombuffer(buffer.handle, np.uint8, buffer.nbytes, buffer.offset)


def map_memory(nbytes: int) -> mmap.mmap:
    """Map zeroed pages, which cost nothing until written, and go back to the system with the last reference."""
    return _map(nbytes, access=mmap.ACCESS_COPY)


class _HostAllocator(Allocator):
    def free_bytes(self) -> int:
        return available_memory()

    def allocate(self, nbytes: int) -> mmap.mmap:
        return map_memory(nbytes)

    def free(self, handle: mmap.mmap) -> None:
        """Do nothing: Python unmaps the memory when its last view is gone."""

    def copy(self, source: Buffer, target: Buffer) -> None:
        host_view(target)[: source.nbytes] = host_view(source)

    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None:
        host_view(buffer)[offset : offset + nbytes] = 0


class _LinuxAllocator(_HostAllocator, VirtualAllocator):
    granularity = mmap.PAGESIZE
    splits_mappings = True

    def free(self, handle: mmap.mmap) -> None:
        self.unmap(handle, 0, len(handle))

    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None:
        """Whole pages are dropped instead of written, so KV costs no memory until it is used."""
        start = buffer.offset + offset
        head = min(nbytes, round_up(start, mmap.PAGESIZE) - start)
        tail = (nbytes - head) % mmap.PAGESIZE
        super().zero(buffer, offset, head)
        super().zero(buffer, offset + nbytes - tail, tail)
        if nbytes > head + tail:
            self.unmap(buffer.handle, start + head, nbytes - head - tail)

    def reserve(self, nbytes: int) -> mmap.mmap:
        return _map(nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def release(self, handle: mmap.mmap, nbytes: int) -> None:
        """Do nothing: Python unmaps the addresses when their last view is gone."""

    def map(self, handle: mmap.mmap, offset: int, nbytes: int) -> None:
        """Do nothing: the kernel maps each page when it is first written."""

    def unmap(self, handle: mmap.mmap, offset: int, nbytes: int) -> None:
        handle.madvise(mmap.MADV_DONTNEED, offset, nbytes)


def _map(nbytes: int, **how: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, max(nbytes, 1), **how)
    except (OSError, OverflowError) as error:
        raise OutOfMemory(
            f"the system refused {format_bytes(nbytes)}", remedy="free memory or use a smaller model"
        ) from error
