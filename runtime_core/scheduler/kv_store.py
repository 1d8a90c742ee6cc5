"""A program's KV buffers. They start small and grow between steps; what is in a block is the backend's business."""

from collections.abc import Iterable
from typing import NamedTuple

from runtime_core.backend import Buffer, Program, State
from runtime_core.errors import OutOfMemory, format_bytes
from runtime_core.scheduler.opened import OpenedDevice


class Counts(NamedTuple):
    """A number of blocks for each of KV's two groups of buffers."""

    full: int
    windowed: int

    def times(self, ratio: int) -> "Counts":
        return Counts(self.full * ratio, self.windowed * ratio)

    def in_blocks_of(self, size: int) -> "Counts":
        return Counts(-(-self.full // size), -(-self.windowed // size))


class KVStore:
    """No executable is bound to a buffer as it is freed, and `check_reuse` sees the new ids before the next run."""

    def __init__(self, device: OpenedDevice, program: Program) -> None:
        self._device, self._pool = device, device.pool
        self._block_bytes, self._layouts = program.block_bytes, program.block_layouts
        self._windowed = frozenset(program.windowed)
        self._buffers: dict[str, Buffer] = {}
        self._most = Counts(0, 0)
        self._publish(Counts(0, 0), context=0)

    def sizes(self, blocks: Counts) -> list[int]:
        return [blocks[name in self._windowed] * nbytes for name, nbytes in self._block_bytes.items()]

    def reset(self, *, context: int, most: Counts) -> None:
        """Drop every block."""
        while self._buffers:
            self._free(self._buffers.popitem()[1])
        self._pool.trim()
        self._most = most
        self._publish(Counts(0, 0), context=context)

    def grow(self, blocks: Counts) -> None:
        """To at least these. If it raises `OutOfMemory`, the blocks that there were are still whole."""
        reached = Counts(self.state.blocks, self.state.window_blocks)
        blocks = Counts(*map(max, blocks, reached))
        if blocks == reached:
            return
        self._check_room(sum(self.sizes(blocks)) - sum(buffer.nbytes for buffer in self._buffers.values()))
        try:
            for name, *sizes in zip(self._block_bytes, *map(self.sizes, (reached, blocks, self._most)), strict=True):
                if sizes[0] < sizes[1]:
                    self._grow_buffer(name, *sizes[1:])
            reached = blocks
        finally:
            self._publish(reached, context=self.state.context)
        self._device.cache.shrink()

    def zero(self, blocks: Iterable[int], *, windowed: bool) -> None:
        for block in blocks:
            for name, block_bytes in self._block_bytes.items():
                if (name in self._windowed) == windowed:
                    self._pool.zero(self._buffers[name], block * block_bytes, block_bytes)

    def _check_room(self, nbytes: int) -> None:
        """A host would agree and kill the process later, and a growth that fails halfway strands what it took."""
        if nbytes > (free := self._pool.allocator.free_bytes()):
            raise OutOfMemory(
                f"KV needs {format_bytes(nbytes)} more, and {format_bytes(free)} are free", remedy="free memory"
            )

    def _grow_buffer(self, name: str, nbytes: int, most: int) -> None:
        old = self._buffers.get(name)
        filled = old.nbytes if old else 0
        if old is None or not self._pool.grow(old, nbytes):
            self._buffers[name] = self._replacement(old, nbytes, most, name)
            if old is not None:  # one buffer at a time, so that growing costs little more than the new size
                self._free(old)
                self._pool.trim()
        if nbytes > filled:
            self._pool.zero(self._buffers[name], filled, nbytes - filled)

    def _replacement(self, old: Buffer | None, nbytes: int, most: int, name: str) -> Buffer:
        new = self._pool.allocate(nbytes, may_grow_to=most, layout=self._layouts.get(name))
        try:
            if old is not None:
                self._pool.copy(old, new)
        except BaseException:
            self._pool.free(new)
            raise
        return new

    def _free(self, buffer: Buffer) -> None:
        self._device.cache.release(buffer)
        self._pool.free(buffer)

    def _publish(self, blocks: Counts, *, context: int) -> None:
        self.state = State(
            buffers=dict(self._buffers),
            buffer_ids=tuple(self._device.hooks.buffer_id(buffer=buffer) for buffer in self._buffers.values()),
            blocks=blocks.full,
            window_blocks=blocks.windowed,
            context=context,
        )
