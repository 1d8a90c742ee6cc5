"""For devices that record a step once and replay it: the shape that is the key, and when a capture is worth it."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from runtime_core.backend.caches.graph_cache import GraphCache
from runtime_core.backend.device import DeviceOptions
from runtime_core.backend.program import Executable, Limits
from runtime_core.errors import DeviceError, format_bytes
from runtime_core.graph import Step

log = logging.getLogger(__name__)

_REMEMBERED = 1024
_PATIENCE = 256  # the steps of a shape that run uncaptured after its capture failed


class Shape(NamedTuple):
    tokens: int
    sequences: int
    rows: int
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, step: Step) -> "Shape":
        return cls(len(step.tokens), len(step.past_lengths), len(step.rows), tuple(sorted(step.outputs)))

    def bucket(self, limits: Limits) -> "Shape":
        """Each size raised to a power of two, within the limits."""
        tokens, sequences, rows = (size and 1 << (size - 1).bit_length() for size in self[:3])
        return Shape(min(tokens, limits.tokens), min(sequences, limits.sequences), min(rows, limits.tokens), self[3])


class CapturePolicy:
    """Captures a shape once it recurs. It keeps only a count for each of the latest keys, on the host."""

    def __init__(self, cache: GraphCache, options: DeviceOptions) -> None:
        self._cache, self._warned = cache, False
        self.enabled = options.choose("graphs", ["on", "off"]) == "on"
        self._waits: OrderedDict[Hashable, int] = OrderedDict()  # the steps that each key has still to run uncaptured

    def attempt(self, key: Hashable, capture: Callable[[], Executable]) -> Executable | None:
        """The captured executable, or None if this step is to run uncaptured. `capture` may raise `DeviceError`."""
        if not self.enabled:
            return None
        wait = self._waits.pop(key, 1)
        self._waits[key] = max(0, wait - 1)
        if len(self._waits) > _REMEMBERED:
            self._waits.popitem(last=False)
        if wait:
            return None
        try:
            executable = capture()
        except DeviceError as error:
            self._give_up(key, error.cause)
            return None
        if self._cache.has_room_for(executable.nbytes):
            return executable
        executable.close()
        self._give_up(key, f"{format_bytes(executable.nbytes)} is more than graph_cache_bytes or free memory allows")
        return None

    def _give_up(self, key: Hashable, cause: str) -> None:
        self._waits[key] = _PATIENCE
        level, self._warned = logging.DEBUG if self._warned else logging.WARNING, True
        log.log(level, "a graph could not be captured (%s), so such steps run uncaptured, which is slower", cause)
