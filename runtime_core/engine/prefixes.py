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
            self._holders[block] += 1
            self.idle.pop(block, None)
            sequence.blocks.append(block)
        sequence.published = len(sequence.blocks)
        sequence.computed = sequence.published * self._block_size

    def publish(self, sequence: Sequence) -> None:
        """Call it only after a finite output: a NaN in a later token of a step can spoil the KV of earlier ones."""
        while sequence.published < sequence.computed // self._block_size:
            key, block = self._key(sequence, sequence.published), sequence.blocks[sequence.published]
            if key not in self._blocks:  # else another sequence computed it too, and this copy stays private
                self._blocks[key], self._keys[block], self._holders[block] = block, key, 1
            sequence.published += 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            self.idle[block] = None

    def evict(self) -> int:
        block = next(iter(self.idle))
        del self.idle[block], self._blocks[self._keys.pop(block)]
        return block

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A cryptographic hash, so that no prompt can be made to read another's KV."""
        keys = sequence.block_keys
        while len(keys) <= index:
            tokens = sequence.tokens[len(keys) * self._block_size : (len(keys) + 1) * self._block_size]
            keys.append(hashlib.sha256(b"".join([*keys[-1:], array("i", tokens).tobytes()])).digest())
        return keys[index]
