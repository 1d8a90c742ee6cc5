"""The interface of a pool's strategy, and the accounts that the strategies of one pool share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from runtime_core.backend.memory.allocator import Allocator, Buffer

_SLACK = 1.1  # a pool may reserve this many times the most that its buffers have used


def round_up(nbytes: int, unit: int) -> int:
    return nbytes + -nbytes % unit


@dataclass
class Ledger:
    """A pool's accounts, in bytes."""

    used: int = 0  # by live buffers, counting one that is being placed
    most_used: int = 0  # the highest `used` so far
    reserved: int = 0  # taken from the device
    peak: int = 0  # the highest `reserved` so far

    def reserve(self, nbytes: int) -> None:
        """Count bytes that were taken from the device, or given back if `nbytes` is negative."""
        self.reserved += nbytes
        self.peak = max(self.peak, self.reserved)

    def would_hoard(self, nbytes: int) -> bool:
        """Whether taking `nbytes` more would pass both the earlier peak and what buffers have needed, with slack.

        A strategy then gives its idle memory back first. Below the earlier peak, keeping that memory costs nothing.
        """
        return self.reserved + nbytes > max(self.peak, _SLACK * max(self.used, self.most_used))


class Strategy(ABC):
    """Decides where a pool's buffers lie. A call that fails leaves every buffer as it was."""

    def __init__(self, allocator: Allocator, ledger: Ledger) -> None:
        self._allocator = allocator
        self._ledger = ledger

    @abstractmethod
    def allocate(self, nbytes: int, may_grow_to: int, layout: Hashable) -> Buffer: ...

    @abstractmethod
    def grow(self, buffer: Buffer, nbytes: int) -> bool: ...

    @abstractmethod
    def free(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def trim(self) -> None: ...

    @abstractmethod
    def footprint(self, sizes: Sequence[int]) -> int:
        """The most bytes that are taken from the device while buffers grow to these sizes, one after another."""

    def _padded(self, nbytes: int) -> int:
        return round_up(max(nbytes, 1) + self._allocator.tail, self._allocator.alignment)
