"""The prefix cache: filled KV blocks that sequences share, found by a hash of all that went into them."""

import hashlib
from array import array
from collections import Counter

from runtime_core.engine.sequence import Sequence


class PrefixCache:
    """The cached blocks of one KV group, with reference counts. A block that nobody holds stays until it is evicted."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._holders: Counter[int] = Counter()
        self.idle: dict[int, None] = {}  # the blocks that nobody holds, longest unused first

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def hold(self, key: bytes, own: int = 0) -> int:
        """Take a reference to the block under this key, and return it. If there is none, `own` becomes that block."""
        block = self.blocks.setdefault(key, own)
        self._keys[block] = key
        self._holders[block] += 1
        self.idle.pop(block, None)
        return block

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            self.idle[block] = None

    def evict(self, block: int = 0) -> int:
        """Forget an idle block, by default the one that has been idle longest, and return it."""
        block = block or next(iter(self.idle))
        del self.idle[block], self.blocks[self._keys.pop(block)]
        return block


def block_key(sequence: Sequence, index: int, block_size: int, lookahead: int = 0) -> bytes:
    """The key of a sequence's block. The hash is cryptographic, so that no prompt can be made to read another's KV.

    `lookahead` is the number of tokens after a block that its KV depends on.
    """
    keys = sequence.block_keys
    while len(keys) <= index:
        start, stop = len(keys) * block_size, (len(keys) + 1) * block_size + lookahead
        spans = [array("i", [span.start]).tobytes() + span.digest for span in sequence.spans_within(start, stop)]
        tokens = array("i", sequence.tokens[start:stop]).tobytes()
        before = keys[-1] if keys else hashlib.sha256(array("f", sequence.lora).tobytes()).digest()
        keys.append(hashlib.sha256(b"".join([before, tokens, *spans])).digest())
    return keys[index]
