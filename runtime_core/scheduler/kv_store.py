"""A program's KV buffers. They start small and grow between steps; what is in a block is the backend's business."""

from collections.abc import Iterable, Mapping

import pluggy

from runtime_core.backend import Buffer, MemoryPool, State


class KVStore:
    """Buffers move only between steps, and `check_reuse` sees their new ids before anything runs again."""

    def __init__(self, pool: MemoryPool, block_bytes: Mapping[str, int], hooks: pluggy.HookRelay) -> None:
        self._pool, self._block_bytes, self._hooks = pool, block_bytes, hooks
        self._buffers: dict[str, Buffer] = {}
        self.max_blocks = 0
        self._publish(blocks=0, context=0)

    def reset(self, *, context: int, max_blocks: int) -> None:
        """Drop every block."""
        while self._buffers:
            self._pool.free(self._buffers.popitem()[1])
        self.max_blocks = max_blocks
        self._publish(blocks=0, context=context)

    def grow(self, blocks: int) -> None:
        """If this raises `OutOfMemory`, the blocks that there were are still whole."""
        reached = self.state.blocks
        try:
            for name, block_bytes in self._block_bytes.items():
                self._grow_buffer(name, blocks * block_bytes, self.max_blocks * block_bytes)
            reached = blocks
        finally:
            self._publish(blocks=reached, context=self.state.context)

    def zero(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for name, block_bytes in self._block_bytes.items():
                self._pool.zero(self._buffers[name], block * block_bytes, block_bytes)

    def _grow_buffer(self, name: str, nbytes: int, most: int) -> None:
        old = self._buffers.get(name)
        if old is not None and (old.nbytes >= nbytes or self._pool.grow(old, nbytes)):
            return
        new = self._pool.allocate(nbytes, may_grow_to=most)
        if old is not None:  # one buffer at a time, so that growing costs little more than the new size
            self._pool.copy(old, new)
            self._pool.free(old)
        self._buffers[name] = new

    def _publish(self, *, blocks: int, context: int) -> None:
        ids = tuple(self._hooks.buffer_id(buffer=buffer) for buffer in self._buffers.values())
        self.state = State(buffers=dict(self._buffers), buffer_ids=ids, blocks=blocks, context=context)
