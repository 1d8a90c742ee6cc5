"""The cache of executables. A plugin chooses the bounds, the key and the reuse rule; the rest is here."""

from collections import OrderedDict
from collections.abc import Hashable

from runtime_core.backend.program import Executable, State


class GraphCache:
    """Holds at most `max_entries` executables, and closes the least recently used to make room."""

    def __init__(self, *, max_entries: int) -> None:
        self._max_entries = max_entries
        self._entries: OrderedDict[Hashable, Executable] = OrderedDict()
        self.hits = self.misses = self.rebinds = self.compiles = self.evictions = 0

    def get(self, key: Hashable) -> Executable | None:
        executable = self._entries.get(key)
        if executable is None:
            self.misses += 1
        else:
            self.hits += 1
            self._entries.move_to_end(key)
        return executable

    def put(self, key: Hashable, executable: Executable) -> None:
        self.discard(key)
        self.compiles += 1
        while len(self._entries) >= self._max_entries:
            self.evictions += 1
            self.discard(next(iter(self._entries)))
        self._entries[key] = executable

    def rebind(self, key: Hashable, state: State) -> None:
        self.rebinds += 1
        try:
            self._entries[key].bind(state)
        except BaseException:
            self.discard(key)  # it may be half bound
            raise

    def discard(self, key: Hashable) -> None:
        if (executable := self._entries.pop(key, None)) is not None:
            executable.close()

    def clear(self) -> None:
        for key in list(self._entries):
            self.discard(key)

    def stats(self) -> dict[str, int]:
        return {
            "entries": len(self._entries),
            "bytes": sum(executable.nbytes for executable in self._entries.values()),
            "hits": self.hits,
            "misses": self.misses,
            "rebinds": self.rebinds,
            "compiles": self.compiles,
            "evictions": self.evictions,
        }
