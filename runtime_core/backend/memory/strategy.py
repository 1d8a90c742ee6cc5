"""What the pool's strategies have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from runtime_core.backend.memory.allocator import Allocator, Buffer

_SLACK = 1.1


def round_up(nbytes: int, unit: int) -> int:
    return nbytes + -nbytes % unit


@dataclass
class Ledger:
    used: int = 0  # in buffers, counting one that is being placed
    most_used: int = 0
    reserved: int = 0  # taken from the device
    peak: int = 0

    def reserve(self, nbytes: int) -> None:
        self.reserved += nbytes
        self.peak = max(self.peak, self.reserved)

    def would_hoard(self, nbytes: int) -> bool:
        """Whether to give idle memory back before taking this much. Below an earlier peak, keeping it is free."""
        return self.reserved + nbytes > max(self.peak, _SLACK * max(self.used, self.most_used))


class Strategy(ABC):
    """Decides where buffers lie. A call that fails leaves every buffer as it was."""

    def __init__(self, allocator: Allocator, ledger: Ledger) -> None:
        self._allocator, self._ledger = allocator, ledger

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
        """The most that is reserved while buffers grow to these sizes, one after another."""

    def _padded(self, nbytes: int) -> int:
        return round_up(max(nbytes, 1) + self._allocator.tail, self._allocator.alignment)
