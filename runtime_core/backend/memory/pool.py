"""The memory pool, which hands out a device's buffers and keeps exact accounts of them."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from runtime_core.backend.memory.allocator import Allocator, Buffer, VirtualAllocator
from runtime_core.backend.memory.recycling import PlainList, Priority
from runtime_core.backend.memory.strategy import Ledger, Strategy
from runtime_core.backend.memory.vmm import Vmm
from runtime_core.errors import OutOfMemory, format_bytes
from runtime_core.options import checks

T = TypeVar("T")


class MemoryPool:
    """Places buffers by one of the strategies "vmm", "buffer" and "priority", which docs/memory.md compares.

    `strategy` is the plugin's default, which the user may overrule. If it is None, the pool uses "vmm" where the
    allocator allows that, and else "buffer". When the device refuses memory, the pool gives its idle memory back and
    tries once more before it raises `OutOfMemory`.
    """

    def __init__(self, allocator: Allocator, *, strategy: str | None = None) -> None:
        self.allocator = allocator
        self._ledger = Ledger()
        kinds: dict[str, type[Strategy]] = {"vmm": Vmm, "buffer": PlainList, "priority": Priority}
        if not isinstance(allocator, VirtualAllocator):
            del kinds["vmm"]
        self._strategies = {name: kind(allocator, self._ledger) for name, kind in kinds.items()}
        self._owners: dict[Buffer, Strategy] = {}
        self.switch(strategy or self.strategies[0])

    @property
    def strategies(self) -> list[str]:
        return list(self._strategies)

    def switch(self, strategy: str) -> None:
        """Place new buffers by this strategy, and measure the peak afresh. Live buffers stay where they are."""
        checks.known("pool", [strategy], self.strategies)
        self.strategy = strategy
        self.trim()
        self._ledger.peak = self._ledger.reserved
        self._ledger.most_used = self._ledger.used

    def allocate(self, nbytes: int, *, may_grow_to: int = 0, layout: Hashable = None) -> Buffer:
        """Return a buffer, which is not zeroed. `may_grow_to` asks for room to grow in place, which only vmm keeps."""
        owner = self._strategies[self.strategy]
        buffer = self._accounted(nbytes, lambda: owner.allocate(nbytes, may_grow_to, layout))
        self._owners[buffer] = owner
        return buffer

    def grow(self, buffer: Buffer, nbytes: int) -> bool:
        """Enlarge the buffer in place. Returns False, and changes nothing, if it would have to move."""
        owner = self._owners[buffer]
        if nbytes > buffer.nbytes and self._accounted(nbytes - buffer.nbytes, lambda: owner.grow(buffer, nbytes)):
            buffer.nbytes = nbytes
        return buffer.nbytes >= nbytes

    def copy(self, source: Buffer, target: Buffer) -> None:
        self.allocator.copy(source, target)

    def zero(self, buffer: Buffer, offset: int, nbytes: int) -> None:
        self.allocator.zero(buffer, offset, nbytes)

    def free(self, buffer: Buffer) -> None:
        owner = self._owners.pop(buffer)
        self._ledger.used -= buffer.nbytes
        buffer.handle = None
        owner.free(buffer)

    def trim(self) -> None:
        """Give idle memory back to the device."""
        for strategy in self._strategies.values():
            strategy.trim()

    def footprint(self, sizes: Sequence[int], strategy: str | None = None) -> int:
        """The most bytes that the pool takes from the device while buffers grow to these sizes, one after another."""
        strategy = self.strategy if strategy is None else strategy
        checks.known("pool", [strategy], self.strategies)
        return self._strategies[strategy].footprint(sizes)

    def stats(self) -> dict[str, int]:
        """The bytes in live buffers (used), those taken from the device (reserved), and the most reserved (peak)."""
        ledger = self._ledger
        return {"used_bytes": ledger.used, "reserved_bytes": ledger.reserved, "peak_bytes": ledger.peak}

    def _accounted(self, nbytes: int, attempt: Callable[[], T]) -> T:
        """Run `attempt`, counting `nbytes` more as used unless it raises or returns False."""
        ledger = self._ledger
        result = None
        ledger.used += nbytes
        try:
            result = self._with_retry(nbytes, attempt)
            return result
        finally:
            if not result:
                ledger.used -= nbytes
            ledger.most_used = max(ledger.most_used, ledger.used)

    def _with_retry(self, nbytes: int, attempt: Callable[[], T]) -> T:
        for _ in range(2):
            try:
                return attempt()
            except (OutOfMemory, MemoryError) as error:
                refusal = str(error)
                self.trim()
        held = format_bytes(self._ledger.reserved)
        free = format_bytes(self.allocator.free_bytes())
        raise OutOfMemory(
            f"the device refused {format_bytes(nbytes)}, with {held} in the pool and {free} free ({refusal})",
            remedy="free memory, or use a smaller model or context",
        )
