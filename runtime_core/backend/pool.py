"""Device memory as the scheduler sees it."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

_serials = itertools.count(1)


@dataclass(eq=False, kw_only=True)
class Buffer:
    handle: Any  # the pool's own: an address, a mapping, a vendor's object
    nbytes: int
    serial: int = field(default_factory=_serials.__next__)  # unique in the process, so it can serve as `buffer_id`


class MemoryPool(ABC):
    """New memory reads as zero. Running out raises `OutOfMemory`."""

    @abstractmethod
    def allocate(self, nbytes: int, *, may_grow_to: int = 0) -> Buffer: ...

    @abstractmethod
    def grow(self, buffer: Buffer, nbytes: int) -> bool:
        """Enlarge the buffer where it is. False if it would have to move."""

    @abstractmethod
    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copy all of `source` to the start of `target`."""

    @abstractmethod
    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None: ...

    @abstractmethod
    def free(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def trim(self) -> None:
        """Give idle memory back to the device."""

    @abstractmethod
    def stats(self) -> dict[str, int]:
        """`used_bytes`, `reserved_bytes` (taken from the device) and `peak_bytes` (the most ever reserved)."""
