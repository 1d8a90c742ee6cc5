"""The interface to a device's raw memory calls. A plugin implements it, and the core builds the pools on top."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

_serials = itertools.count(1)


@dataclass(eq=False, kw_only=True)
class Buffer:
    """A range of device memory that a `MemoryPool` has handed out."""

    handle: Any  # what `allocate` or `reserve` returned: an address, a mapping, a vendor's object; None once freed
    offset: int = 0  # bytes from the handle's start; always 0 for a handle from `allocate`
    nbytes: int
    serial: int = field(default_factory=_serials.__next__)  # unique in the process, so it can serve as `buffer_id`


class Allocator(ABC):
    """Allocates, frees, copies and zeroes a device's memory. A call that runs out of memory raises `OutOfMemory`.

    The pool may hand a freed buffer out again at once, so a device that queues its work must run it in order.
    """

    alignment: int = 64  # of a buffer's start
    tail: int = 0  # bytes after a buffer that the device may touch

    @abstractmethod
    def free_bytes(self) -> int:
        """The bytes that the device could still allocate, at this moment."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Allocate memory, which need not be zeroed, and return a handle to it."""

    def allocate_as(self, nbytes: int, layout: Hashable) -> Any:
        """Allocate on a device whose memory is typed. `layout` is one of `Program.block_layouts`, or None."""
        return self.allocate(nbytes)

    @abstractmethod
    def free(self, handle: Any) -> None: ...

    @abstractmethod
    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copy all of `source` to the start of `target`."""

    @abstractmethod
    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None: ...

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work. The pool calls this before it gives any memory back to the device."""


class VirtualAllocator(Allocator):
    """An allocator that can reserve addresses first and map memory behind them later, which the `vmm` pool needs.

    Its offsets and sizes are multiples of `granularity`, the size of one granule.
    """

    granularity: int
    splits_mappings: bool = False  # whether part of a mapping can be unmapped; if not, granules are mapped singly

    @abstractmethod
    def reserve(self, nbytes: int) -> Any:
        """Reserve addresses with no memory behind them, and return a handle to them."""

    @abstractmethod
    def release(self, handle: Any, nbytes: int) -> None:
        """Give back the addresses from `reserve`. All of them have been unmapped before."""

    @abstractmethod
    def map(self, handle: Any, offset: int, nbytes: int) -> None: ...

    @abstractmethod
    def unmap(self, handle: Any, offset: int, nbytes: int) -> None: ...
