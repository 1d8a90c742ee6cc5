"""An opened device: its hooks, its pool and its graph cache."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from runtime_core.backend import DeviceOptions, GraphCache, MemoryPool
from runtime_core.backend.hooks import DeviceHooks, bind_hooks
from runtime_core.errors import DeviceError, Error, OutOfMemory
from runtime_core.graph import Node
from runtime_core.scheduler.choice import Placement
from runtime_core.timeline import Timeline

log = logging.getLogger(__name__)

T = TypeVar("T")


class OpenedDevice:
    def __init__(self, placement: Placement, options: DeviceOptions, timeline: Timeline) -> None:
        self.placement, self.name, self.timeline = placement, str(placement), timeline
        with self.as_error("open"):
            assert placement.plugin.hooks is not None
            opened = placement.plugin.hooks.open_device(device=placement.device, options=options)
            self.hooks = bind_hooks(DeviceHooks, opened)
            try:
                self.pool: MemoryPool = self.hooks.memory_pool()
                self.pool.switch(options.choose("pool", self.pool.strategies, self.pool.strategy))
                self.cache: GraphCache = self.hooks.graph_cache()
                self.cache.configure(options, self.pool.allocator.free_bytes)
            except BaseException:
                with self.closing():
                    self.hooks.close_device()
                raise
        name = self.name  # not through self, since a cycle would keep the backend's memory after close
        self.cache.on_eviction = lambda key, reason: timeline.note(logging.DEBUG, name, "evict", reason, key=key)

    @property
    def cache_bytes(self) -> int:
        """The graph cache's share of the budget."""
        return min(self.cache.max_bytes, self.placement.device.free_bytes // 2)

    def refusal(self, nodes: Iterable[Node]) -> str | None:
        with self.as_error("say what it supports"):
            return next(
                (f"{self.name} cannot run {node}" for node in nodes if not self.hooks.supports(node=node)), None
            )

    def memory_needed(self, nodes: Iterable[Node]) -> int:
        with self.as_error("estimate its memory"):
            return sum(self.hooks.memory_needed(node=node) for node in nodes if node.weights)

    def recover(self, error: Exception, action: str, attempt: Callable[[], T]) -> T:
        """After `attempt` raised `error`. If memory ran out, drop the cached executables and try once more."""
        with self.as_error(action):
            if not isinstance(error, OutOfMemory | MemoryError):
                raise error
            self.timeline.note(logging.INFO, self.name, "out of memory", f"it tries once more to {action}")
            self.cache.evict_all("memory ran out")
            self.pool.trim()
            return attempt()

    def close(self) -> None:
        with self.closing():
            self.pool.trim()
        with self.closing():
            self.hooks.close_device()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """One thing that fails to close must not keep the rest open."""
        try:
            yield
        except Exception as error:
            log.warning("%s did not close cleanly: %s: %s", self.name, type(error).__name__, error)

    @contextlib.contextmanager
    def as_error(self, action: str) -> Iterator[None]:
        """Whatever a backend raises reaches the user as an `Error`."""
        try:
            yield
        except Error:
            raise
        except MemoryError as error:
            raise OutOfMemory(
                f"{self.name} has no memory to {action}", remedy="use a smaller model or context"
            ) from error
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.400}"
            raise DeviceError(f"{self.name} failed to {action} ({cause})", remedy="try another device") from error


class OpenedDevices(dict[str, OpenedDevice]):
    """Opens each device when it is first wanted, and only once. Those that are lent to it stay their owner's."""

    def __init__(self, options: DeviceOptions, timeline: Timeline, lent: Iterable[OpenedDevice] = ()) -> None:
        self._options, self._timeline, self._lent = options, timeline, {device.name: device for device in lent}

    def open(self, placement: Placement) -> OpenedDevice:
        if str(placement) in self._lent:
            return self._lent[str(placement)]
        if str(placement) not in self:
            self[str(placement)] = OpenedDevice(placement, self._options, self._timeline)
        return self[str(placement)]

    def close(self, but: Iterable[OpenedDevice] = ()) -> None:
        for name in self.keys() - {device.name for device in but}:
            self.pop(name).close()
