"""Full KV blocks that any sequence may use, found by all the tokens that lead up to their end."""

import hashlib
from array import array
from collections import Counter

from runtime_core.engine.sequence import Sequence


class PrefixCache:
    """A block stays here after its last holder has gone, until it is evicted."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._holders: Counter[int] = Counter()
        self.idle: dict[int, None] = {}  # the blocks that nobody holds, longest unused first

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def claim(self, sequence: Sequence) -> None:
        """Start the sequence with the blocks that are here, short of the first position whose output it wants."""
        for index in range(sequence.first_wanted // self._block_size):
            block = self._blocks.get(self._key(sequence, index))
            if block is None:
                break
            self._hold(block)
            sequence.blocks.append(block)
        sequence.published = len(sequence.blocks)
        sequence.computed = sequence.published * self._block_size

    def publish(self, sequence: Sequence) -> list[int]:
        """Call it only after a finite output: a NaN in a later token of a step can spoil the KV of earlier ones.

        Where another sequence was first, this one moves to that block, and its own are returned. So whoever holds a
        block holds all before it, and a prefix is never evicted from the middle.
        """
        duplicates = []
        while sequence.published < sequence.computed // self._block_size:
            key, own = self._key(sequence, sequence.published), sequence.blocks[sequence.published]
            block = sequence.blocks[sequence.published] = self._blocks.setdefault(key, own)
            self._keys[block] = key
            self._hold(block)
            if own != block:
                duplicates.append(own)
            sequence.published += 1
        return duplicates

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            self.idle[block] = None

    def evict(self) -> int:
        block = next(iter(self.idle))
        del self.idle[block], self._blocks[self._keys.pop(block)]
        return block

    def _hold(self, block: int) -> None:
        self._holders[block] += 1
        self.idle.pop(block, None)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A cryptographic hash, so that no prompt can be made to read another's KV."""
        keys = sequence.block_keys
        while len(keys) <= index:
            tokens = sequence.tokens[len(keys) * self._block_size : (len(keys) + 1) * self._block_size]
            keys.append(hashlib.sha256(b"".join([*keys[-1:], array("i", tokens).tobytes()])).digest())
        return keys[index]
