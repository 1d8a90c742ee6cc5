"""A program's KV buffers. They start empty and grow between steps. What a block holds is the backend's business."""

from collections.abc import Iterable

from runtime_core.backend import Buffer, Program, State
from runtime_core.errors import OutOfMemory, format_bytes
from runtime_core.scheduler.budget import room_to_grow
from runtime_core.scheduler.kv_groups import ByGroup, group_of, state_fields
from runtime_core.scheduler.opened import OpenedDevice


class KVStore:
    """Allocates, grows and frees the buffers, and shows them to the backend as `state`.

    Executables let go of a buffer before it is freed, and `check_reuse` sees the new ids before the next run.
    """

    def __init__(self, device: OpenedDevice, program: Program) -> None:
        self._device = device
        self._pool = device.pool
        self._block_bytes = {**program.block_bytes, **program.slot_bytes}
        self._layouts = program.block_layouts
        self._group_of = {name: group_of(program, name) for name in self._block_bytes}
        self._buffers: dict[str, Buffer] = {}
        self._max_blocks: ByGroup = {}
        self._publish({}, context=0)

    def sizes(self, blocks: ByGroup) -> dict[str, int]:
        """The bytes of each buffer when its group has that many blocks."""
        return {name: blocks.get(self._group_of[name], 0) * nbytes for name, nbytes in self._block_bytes.items()}

    def reset(self, *, context: int, max_blocks: ByGroup) -> None:
        """Free every buffer. They will never grow beyond `max_blocks`."""
        while self._buffers:
            self._free(self._buffers.popitem()[1])
        self._pool.trim()
        self._max_blocks = max_blocks
        self._publish({}, context=context)

    def grow(self, blocks: ByGroup) -> None:
        """Give each group at least that many blocks. After `OutOfMemory`, the earlier blocks are still intact."""
        reached = self._blocks
        blocks = {**reached, **{group: max(count, reached.get(group, 0)) for group, count in blocks.items()}}
        if blocks == reached:
            return
        old_sizes, new_sizes, max_sizes = map(self.sizes, (reached, blocks, self._max_blocks))
        self._check_room(sum(new_sizes.values()) - sum(buffer.nbytes for buffer in self._buffers.values()))
        try:
            for name, nbytes in new_sizes.items():
                if nbytes > old_sizes[name]:
                    self._grow_buffer(name, nbytes, max_sizes[name])
            reached = blocks
        finally:
            self._publish(reached, context=self.state.context)
        self._device.cache.shrink()

    def zero(self, group: str, blocks: Iterable[int]) -> None:
        """Clear these blocks in every buffer of the group."""
        for block in blocks:
            for name, block_bytes in self._block_bytes.items():
                if self._group_of[name] == group:
                    self._pool.zero(self._buffers[name], block * block_bytes, block_bytes)

    def _check_room(self, nbytes: int) -> None:
        # The host would grant the memory and kill the process later, and a growth that fails halfway wastes memory.
        if nbytes > (free := room_to_grow(self._device)):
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

    def _publish(self, blocks: ByGroup, *, context: int) -> None:
        self._blocks = blocks
        self.state = State(
            buffers=dict(self._buffers),
            buffer_ids=tuple(self._device.hooks.buffer_id(buffer=buffer) for buffer in self._buffers.values()),
            context=context,
            **state_fields(blocks),
        )
