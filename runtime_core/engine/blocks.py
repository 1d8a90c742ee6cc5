"""Which KV blocks belong to which sequence."""

import logging
from typing import Protocol

from runtime_core.engine.sequence import Sequence
from runtime_core.errors import OutOfMemory

log = logging.getLogger(__name__)

_FIRST_TOKENS = 256


class Storage(Protocol):
    max_blocks: int

    def grow(self, blocks: int) -> None: ...


class Blocks:
    """Hands out block numbers, and doubles the storage when they run out. Block 0 is padding and is never given."""

    def __init__(self, storage: Storage, block_size: int) -> None:
        self._storage, self._block_size = storage, block_size
        self._free: list[int] = []
        self.total = 0

    @property
    def used(self) -> int:
        return self.total - len(self._free)

    def reserve(self, sequence: Sequence) -> bool:
        """Give the sequence room for all its tokens, or nothing."""
        needed = -(-len(sequence.tokens) // self._block_size) - len(sequence.blocks)
        if needed > len(self._free) and not self._grow(self.used + needed):
            return False
        for _ in range(needed):
            sequence.blocks.append(self._free.pop())
        return True

    def release(self, sequence: Sequence) -> None:
        self._free.extend(reversed(sequence.blocks))
        del sequence.blocks[:]
        sequence.computed = 0

    def _grow(self, least: int) -> bool:
        most = self._storage.max_blocks - 1
        if least > most:
            return False
        doubled = min(most, max(least, 2 * self.total, _FIRST_TOKENS // self._block_size))
        for total in dict.fromkeys((doubled, least)):
            try:
                self._storage.grow(total + 1)
            except OutOfMemory as error:
                log.info("KV cannot grow to %d blocks: %s", total, error)
                continue
            log.debug("KV grew to %d blocks of %d tokens", total, self._block_size)
            self._free[:0] = range(total, self.total, -1)  # behind the blocks whose pages are already in use
            self.total = total
            return True
        return False
