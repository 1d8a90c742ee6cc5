"""A device's raw memory calls. They are all that a plugin writes to get the three pools."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

_serials = itertools.count(1)


@dataclass(eq=False, kw_only=True)
class Buffer:
    handle: Any  # what `allocate` or `reserve` returned: an address, a mapping, a vendor's object; None once freed
    offset: int = 0  # bytes from the handle's start; always 0 for a handle from `allocate`
    nbytes: int
    serial: int = field(default_factory=_serials.__next__)  # unique in the process, so it can serve as `buffer_id`


class Allocator(ABC):
    """Running out raises `OutOfMemory`. A freed buffer may be handed out again at once, so queue work in order."""

    alignment: int = 64  # of a buffer's start
    tail: int = 0  # bytes after a buffer that the device may touch

    @abstractmethod
    def free_bytes(self) -> int:
        """What the device could still give, now."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A handle to memory, which need not be zeroed."""

    def allocate_as(self, nbytes: int, layout: Hashable) -> Any:
        """For a device whose memory is typed. The layout is one of `Program.block_layouts`, or None."""
        return self.allocate(nbytes)

    @abstractmethod
    def free(self, handle: Any) -> None: ...

    @abstractmethod
    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copy all of `source` to the start of `target`."""

    @abstractmethod
    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None: ...

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work. It is called before any memory goes back to the device."""


class VirtualAllocator(Allocator):
    """A device that reserves addresses apart from the memory behind them. Offsets and sizes are whole granules."""

    granularity: int
    splits_mappings: bool = False  # whether part of a mapping can be unmapped; if not, each is of one granule

    @abstractmethod
    def reserve(self, nbytes: int) -> Any:
        """A handle to addresses with no memory behind them."""

    @abstractmethod
    def release(self, handle: Any, nbytes: int) -> None:
        """Undo `reserve`. Nothing is mapped by then."""

    @abstractmethod
    def map(self, handle: Any, offset: int, nbytes: int) -> None: ...

    @abstractmethod
    def unmap(self, handle: Any, offset: int, nbytes: int) -> None: ...
