"""The cache of executables. A plugin chooses its bounds, keys and reuse rule, and the core does the rest."""

import sys
from collections.abc import Callable, Hashable

from runtime_core.backend.caches.eviction import POLICIES
from runtime_core.backend.device import DeviceOptions
from runtime_core.backend.memory.allocator import Buffer
from runtime_core.backend.program import Executable, State
from runtime_core.errors import format_bytes
from runtime_core.options import checks
from runtime_core.options.defaults import Default

_DEFAULT_ENTRIES = Default(64)
_ENTRIES_FOR_A_PART = 16


class GraphCache:
    """Holds one device's executables by key, within a bound on entries and a bound on bytes.

    The bound on bytes is `max_bytes`, or else `share` of the device's free memory. The scheduler changes the cache only
    between runs, so an executable is closed as soon as it is evicted, and never while it runs.
    """

    def __init__(
        self,
        *,
        max_entries: int = _DEFAULT_ENTRIES,
        max_bytes: int | None = None,
        share: float = 0.05,
        eviction: str = "frequency",
    ) -> None:
        checks.known("eviction policy", [eviction], POLICIES)
        self.max_entries = checks.integer("max_entries", max_entries, least=1)
        self._entries_may_grow = isinstance(max_entries, Default)
        self.max_bytes = sys.maxsize if max_bytes is None else max_bytes
        self.on_eviction: Callable[[Hashable, str], None] = lambda key, reason: None
        self._share = share if max_bytes is None else None
        self._default_eviction = eviction
        self._policy = POLICIES[eviction]()
        self._free_bytes: Callable[[], int] = lambda: sys.maxsize
        self._entries: dict[Hashable, Executable] = {}
        self._counts = dict.fromkeys(("hits", "misses", "rebinds", "compiles", "evictions", "uncached"), 0)

    def configure(self, options: DeviceOptions, free_bytes: Callable[[], int]) -> None:
        """Apply the user's options, which overrule the plugin's defaults. The scheduler calls this once."""
        self._free_bytes = free_bytes
        default_bytes = self.max_bytes if self._share is None else int(self._share * free_bytes())
        self.max_bytes = options.integer("graph_cache_bytes", default_bytes, least=0)
        self.max_entries = options.integer("graph_cache_entries", self.max_entries, least=1)
        self._entries_may_grow &= not options.is_set("graph_cache_entries")
        self._policy = POLICIES[options.choose("eviction", list(POLICIES), self._default_eviction)]()

    def make_room_for(self, parts: int) -> None:
        """Raise the bound on entries for a split that gives the device many parts, unless a plugin or a user set it.

        Every step runs an executable of each part, so with too few entries each would be evicted before its next use.
        """
        if self._entries_may_grow:
            self.max_entries = max(self.max_entries, _ENTRIES_FOR_A_PART * parts)

    @property
    def nbytes(self) -> int:
        return sum(executable.nbytes for executable in self._entries.values())

    def get(self, key: Hashable) -> Executable | None:
        executable = self._entries.get(key)
        if executable is None:
            self._counts["misses"] += 1
        else:
            self._counts["hits"] += 1
            self._policy.use(key)
        return executable

    def has_room_for(self, nbytes: int) -> bool:
        """Whether a new executable, which already holds `nbytes`, would be kept, even at the cost of all others."""
        return nbytes <= self._byte_bound(nbytes)

    def put(self, key: Hashable, executable: Executable) -> bool:
        """Store the executable, evicting others if need be.

        Returns False if it is not `cacheable` or is over the bound by itself. The caller must then close it.
        """
        self.discard(key)
        self._counts["compiles"] += executable.cacheable
        if not executable.cacheable or (room := self._byte_bound(executable.nbytes) - executable.nbytes) < 0:
            self._counts["uncached"] += 1
            return False
        while len(self._entries) >= self.max_entries:
            self._evict(self._policy.victim(self._entries), f"the cache holds at most {self.max_entries} entries")
        self._evict_down_to(room)
        self._entries[key] = executable
        self._policy.use(key)
        return True

    def rebind(self, key: Hashable, state: State) -> None:
        """Bind the key's executable to new KV buffers. If that fails, discard it."""
        self._counts["rebinds"] += 1
        try:
            self._entries[key].bind(state)
        except BaseException:
            self.discard(key)  # it may be half bound
            raise

    def release(self, buffer: Buffer) -> None:
        """Unbind the executables that use this buffer, which is about to be freed. Evict those that cannot unbind."""
        for key, executable in list(self._entries.items()):
            if buffer in executable.state.buffers.values() and not executable.unbind():
                self._evict(key, "its KV buffer is being freed")

    def shrink(self) -> None:
        """Evict until the bound on bytes holds again. It falls when something else takes the device's memory."""
        self._evict_down_to(self._byte_bound(0))

    def evict_all(self, reason: str) -> None:
        for key in list(self._entries):
            self._evict(key, reason)

    def discard(self, key: Hashable) -> None:
        if (executable := self._entries.pop(key, None)) is not None:
            executable.close()

    def clear(self) -> None:
        for key in list(self._entries):
            self.discard(key)

    def stats(self) -> dict[str, int]:
        return {"entries": len(self._entries), "bytes": self.nbytes, **self._counts}

    def _byte_bound(self, new_bytes: int) -> int:
        """The bound on bytes now: `max_bytes`, and at most half of what would be free without any executable."""
        return min(self.max_bytes, (self._free_bytes() + self.nbytes + new_bytes) // 2)

    def _evict_down_to(self, nbytes: int) -> None:
        while self.nbytes > nbytes:
            holding_memory = [key for key, executable in self._entries.items() if executable.nbytes]
            self._evict(self._policy.victim(holding_memory), f"there is room for only {format_bytes(nbytes)} of others")

    def _evict(self, key: Hashable, reason: str) -> None:
        self._counts["evictions"] += 1
        self.on_eviction(key, reason)
        self.discard(key)
