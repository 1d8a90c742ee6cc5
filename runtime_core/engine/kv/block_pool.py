"""The block numbers of one KV group: which are free, which are cached, and when the buffers must grow."""

import logging
import sys
from array import array
from collections.abc import Iterable, Mapping
from typing import Protocol

from runtime_core.engine.kv.prefix_cache import PrefixCache
from runtime_core.errors import DeviceError, cause_of
from runtime_core.scheduler.kv_groups import ByGroup, KVGroup
from runtime_core.tracing.timeline import Timeline


class KVStorage(Protocol):
    """What the engine's bookkeeping needs of the `Scheduler`, so that it can be tested with integers alone."""

    block_size: int
    max_blocks: ByGroup
    timeline: Timeline

    @property
    def kv_groups(self) -> Mapping[str, KVGroup]: ...

    def grow(self, blocks: ByGroup) -> None: ...


class BlockPool:
    """Hands out blocks from the free list, then by growing the storage, and last by evicting cached prefixes.

    Block 0 is padding and is never handed out. At most `cached_tokens` stay in blocks that no sequence holds.
    """

    def __init__(self, storage: KVStorage, group: KVGroup, cached_tokens: int) -> None:
        self.group = group
        self.prefix_cache = PrefixCache()
        self.max_idle_blocks = group.cached_blocks(cached_tokens)
        self.total = 0  # blocks in the storage, without block 0
        self.refusal = ""  # why the storage last failed to grow
        self._storage = storage
        self._free: list[int] = []
        self._refused_total = sys.maxsize

    def stats(self) -> dict[str, int]:
        cached = len(self.prefix_cache.idle)
        used = self.total - len(self._free) - cached
        return counters(type(self.group), used=used, cached=cached, total=self.total)

    def extend(self, blocks: "array[int]", length: int) -> bool:
        """Append blocks until there are `length`. If there are not enough, append none and return False."""
        needed = length - len(blocks)
        if needed > len(self._free) and not self._make_room(needed):
            return False
        for _ in range(needed):
            blocks.append(self._free.pop())
        return True

    def publish(self, key: bytes, own: int) -> int:
        """Put a filled block into the prefix cache. If the key has a block already, free `own` and return that one."""
        block = self.prefix_cache.hold(key, own)
        if block != own:
            self._free.append(own)
        return block

    def release(self, blocks: Iterable[int]) -> None:
        """Take blocks back from a sequence. Those in the prefix cache will be evicted in this order."""
        for block in filter(None, blocks):
            if block in self.prefix_cache:
                self.prefix_cache.release(block)
            else:
                self._free.append(block)
        while len(self.prefix_cache.idle) > self.max_idle_blocks:
            self._free.append(self.prefix_cache.evict())

    def evict(self, keys: Iterable[bytes]) -> None:
        """Evict the blocks under these keys, but not those that a sequence holds."""
        cache = self.prefix_cache
        for key in keys:
            if (block := cache.blocks.get(key, 0)) in cache.idle:
                self._free.append(cache.evict(block))

    def allow_retry(self) -> None:
        """Let the storage try again to grow to a size that failed before."""
        self._refused_total = sys.maxsize

    def _make_room(self, needed: int) -> bool:
        without_evicting = self.total + needed - len(self._free)
        least = without_evicting - len(self.prefix_cache.idle)
        most = self._storage.max_blocks[self.group.name] - 1
        if least > most:
            return False
        ample = max(without_evicting, self.group.next_size(self.total))
        # A refusal costs the device its cached executables, so after one the storage grows only when it must.
        evicts_instead = self.refusal and least <= self.total
        if not evicts_instead and not any(map(self._grow, (min(most, ample), min(most, without_evicting), least))):
            return False
        while len(self._free) < needed:
            self._free.append(self.prefix_cache.evict())
        return True

    def _grow(self, total: int) -> bool:
        if total <= self.total:
            return True
        if total >= self._refused_total:
            return False
        timeline = self._storage.timeline
        try:
            self._storage.grow({self.group.name: total + 1})
        except DeviceError as error:
            self._refused_total = total
            self.refusal = cause_of(error)
            timeline.note(logging.INFO, "engine", "refused growth", self.refusal, blocks=total)
            return False
        timeline.note(logging.DEBUG, "engine", "grow", self.group.describe_size(total))
        self._free[:0] = range(total, self.total, -1)  # used last, after the blocks whose pages are already touched
        self.total = total
        return True


def counters(kind: type[KVGroup], *, used: int = 0, cached: int = 0, total: int = 0) -> dict[str, int]:
    """A group's counters, under their names in `LLM.stats`."""
    return {kind.counter.format(name): count for name, count in (("used", used), ("cached", cached), ("total", total))}
