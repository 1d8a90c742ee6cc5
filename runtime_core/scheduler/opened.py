"""A device that is open: its hooks, its memory pool and its graph cache."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from typing import TypeVar

from runtime_core.backend import DeviceOptions, GraphCache, KVLayout, MemoryPool
from runtime_core.backend.faults import describe_fault
from runtime_core.backend.hooks import DeviceHooks, bind_hooks
from runtime_core.errors import DeviceError, Error, OutOfMemory
from runtime_core.graph import Graph, Node
from runtime_core.graph.decomposition import decompose_graph, decompose_node
from runtime_core.scheduler.choice import Placement
from runtime_core.tracing.timeline import Timeline

log = logging.getLogger(__name__)

T = TypeVar("T")

_ASSUMED_KV_LAYOUT = KVLayout(block_size=64, value_bytes=2, frees_old_blocks=True)  # if a plugin states none


class OpenedDevice:
    """The core's side of a device. It turns whatever the plugin raises into an `Error`."""

    def __init__(self, placement: Placement, options: DeviceOptions, timeline: Timeline) -> None:
        self.placement = placement
        self.name = str(placement)
        self.timeline = timeline
        self._supported: dict[Node, bool] = {}
        with self.as_error("open"):
            assert placement.plugin.hooks is not None
            opened = placement.plugin.hooks.open_device(device=placement.device, options=options)
            self.hooks = bind_hooks(DeviceHooks, opened)
            try:
                self.pool: MemoryPool = self.hooks.memory_pool()
                self.pool.switch(options.choose("pool", self.pool.strategies, self.pool.strategy))
                self.cache: GraphCache = self.hooks.graph_cache()
                self.cache.configure(options, self.pool.allocator.free_bytes)
                self.kv_layout: KVLayout = self.hooks.kv_layout() or _ASSUMED_KV_LAYOUT
                if not isinstance(self.kv_layout, KVLayout):
                    raise TypeError(f"kv_layout gave {self.kv_layout!r:.60}, which is not a KVLayout")
            except BaseException:
                with self.closing():
                    self.hooks.close_device()
                raise
        name = self.name  # not through self, since a cycle would keep the backend's memory after close
        self.cache.on_eviction = lambda key, reason: timeline.note(logging.DEBUG, name, "evict", reason, key=key)

    @property
    def cache_bytes(self) -> int:
        """The graph cache's share of the memory budget."""
        return min(self.cache.max_bytes, self.placement.device.free_bytes // 2)

    def supports(self, node: Node) -> bool:
        """Whether the device runs this node natively. The plugin is asked only once for each node."""
        if node not in self._supported:
            with self.as_error("say what it supports"):
                self._supported[node] = bool(self.hooks.supports(node=node))
        return self._supported[node]

    def refusal(self, nodes: Iterable[Node]) -> str | None:
        """Name the first of these nodes that the device can run neither natively nor decomposed, if there is one."""
        for node in nodes:
            for lacking in filterfalse(self.supports, decompose_node(node, self.supports)):
                detail = "" if lacking is node else f", nor the {type(lacking).__name__} in its decomposition"
                return f"{self.name} cannot run {node}{detail}"
        return None

    def nodes_to_run(self, nodes: Iterable[Node]) -> list[Node]:
        """These nodes, with the decomposition in place of each one that the device lacks."""
        return [simpler for node in nodes for simpler in decompose_node(node, self.supports)]

    def graph_to_run(self, graph: Graph) -> Graph:
        """The graph, with the decomposition in place of each node that the device lacks."""
        lacking = {type(node).__name__ for node in graph.nodes if not self.supports(node)}
        if not lacking:
            return graph
        reason = f"it has no kernel for {', '.join(sorted(lacking))}, so simpler operations compute the same"
        self.timeline.note(logging.INFO, self.name, "decompose", reason)
        return decompose_graph(graph, self.supports)

    def memory_needed(self, nodes: Iterable[Node]) -> int:
        """The bytes that the nodes' weights will take on the device."""
        with self.as_error("estimate its memory"):
            return sum(self.hooks.memory_needed(node=node) for node in nodes if node.weights)

    def recover(self, error: Exception, action: str, attempt: Callable[[], T]) -> T:
        """Handle an `error` that `attempt` raised. If memory ran out, drop the cached executables and try again."""
        with self.as_error(action):
            if not isinstance(error, OutOfMemory | MemoryError):
                raise error
            self.timeline.note(logging.INFO, self.name, "out of memory", f"it tries once more to {action}")
            self.cache.evict_all("memory ran out")
            self.pool.trim()
            return attempt()

    def close(self) -> None:
        self._supported.clear()
        with self.closing():
            self.pool.trim()
        with self.closing():
            self.hooks.close_device()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Log a failure in the block and go on, so that one thing that fails to close keeps nothing else open."""
        try:
            yield
        except Exception as error:
            log.warning("%s did not close cleanly: %s: %s", self.name, type(error).__name__, error)

    @contextlib.contextmanager
    def as_error(self, action: str) -> Iterator[None]:
        """Turn any exception in the block into an `Error` that says what the device failed to do."""
        try:
            yield
        except Error:
            raise
        except MemoryError as error:
            raise OutOfMemory(
                f"{self.name} has no memory to {action}", remedy="use a smaller model or context"
            ) from error
        except Exception as error:
            raise DeviceError(
                f"{self.name} failed to {action} ({describe_fault(error)})",
                remedy="try another device, or log with -vv to get the traceback for its plugin's authors",
            ) from error


class OpenedDevices(dict[str, OpenedDevice]):
    """Opens each device once, when it is first wanted. Those in `lent` are open already, and stay open."""

    def __init__(self, options: DeviceOptions, timeline: Timeline, lent: Iterable[OpenedDevice] = ()) -> None:
        self._options = options
        self._timeline = timeline
        self._lent = {device.name: device for device in lent}

    def open(self, placement: Placement) -> OpenedDevice:
        if str(placement) in self._lent:
            return self._lent[str(placement)]
        if str(placement) not in self:
            self[str(placement)] = OpenedDevice(placement, self._options, self._timeline)
        return self[str(placement)]

    def close(self, but: Iterable[OpenedDevice] = ()) -> None:
        for name in self.keys() - {device.name for device in but}:
            self.pop(name).close()
