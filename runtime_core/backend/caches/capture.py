"""Helpers for devices that capture a step once and replay it, as CUDA graphs do: a cache key, and when to capture."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from runtime_core.backend.caches.graph_cache import GraphCache
from runtime_core.backend.device import DeviceOptions
from runtime_core.backend.program import Executable, Limits
from runtime_core.errors import DeviceError, cause_of, format_bytes
from runtime_core.graph import Step

log = logging.getLogger(__name__)

_MAX_KEYS = 1024
_STEPS_BEFORE_RETRY = 256  # after a capture has failed, this many steps of its shape run uncaptured


class Shape(NamedTuple):
    """A step's numbers of tokens, sequences and output rows, and the outputs that it wants, as a graph key."""

    tokens: int
    sequences: int
    rows: int
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, step: Step) -> "Shape":
        return cls(len(step.tokens), len(step.past_lengths), len(step.rows), tuple(sorted(step.outputs)))

    def bucket(self, limits: Limits) -> "Shape":
        """Round each size up to a power of two, within the limits, so that similar steps share one key."""
        tokens, sequences, rows = (size and 1 << (size - 1).bit_length() for size in self[:3])
        return Shape(min(tokens, limits.tokens), min(sequences, limits.sequences), min(rows, limits.tokens), self[3])


class CapturePolicy:
    """Decides when to capture: a key's first step runs uncaptured, and its second is captured.

    It remembers only a counter for each of the latest keys, so a shape that never recurs costs no device memory.
    """

    def __init__(self, cache: GraphCache, options: DeviceOptions) -> None:
        self._cache = cache
        self._warned = False
        self.enabled = options.choose("graphs", ["on", "off"]) == "on"
        self._steps_to_wait: OrderedDict[Hashable, int] = OrderedDict()  # before each key is captured

    def attempt(self, key: Hashable, capture: Callable[[], Executable]) -> Executable | None:
        """Call `capture` if this key is due, and return its executable. None means that the step runs uncaptured.

        If `capture` raises `DeviceError`, or its result is too large to cache, the key is not tried again for a while.
        """
        if not self.enabled:
            return None
        wait = self._steps_to_wait.pop(key, 1)
        self._steps_to_wait[key] = max(0, wait - 1)
        if len(self._steps_to_wait) > _MAX_KEYS:
            self._steps_to_wait.popitem(last=False)
        if wait:
            return None
        try:
            executable = capture()
        except DeviceError as error:
            self._give_up(key, cause_of(error))
            return None
        if self._cache.has_room_for(executable.nbytes):
            return executable
        executable.close()
        self._give_up(key, f"{format_bytes(executable.nbytes)} is more than graph_cache_bytes or free memory allows")
        return None

    def _give_up(self, key: Hashable, cause: str) -> None:
        self._steps_to_wait[key] = _STEPS_BEFORE_RETRY
        level = logging.DEBUG if self._warned else logging.WARNING
        self._warned = True
        log.log(level, "a graph could not be captured (%s), so such steps run uncaptured, which is slower", cause)
