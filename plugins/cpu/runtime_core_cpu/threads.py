"""The native thread pool."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence

from runtime_core.errors import DeviceError
from runtime_core_cpu import numa
from runtime_core_cpu.library import library

log = logging.getLogger(__name__)


class Threads:
    """Its threads sleep when there is no work. If they span NUMA nodes, each node has a share of every job."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.is_started_up = False  # until then, other threads of the process need cores too
        self._in_use = threading.Lock()
        self._next_in_line = threading.Lock()
        self._nodes = numa.nodes_for(count)
        self._share_of_cpu = numa.share_of_each_cpu(self._nodes)  # the pool keeps a pointer to it
        self.handle = library().threads_start(count, self._share_of_cpu, len(self._share_of_cpu))
        if not self.handle:
            raise DeviceError(f"the system refused to start {count} threads", remedy="ask for fewer")

    @property
    def jobs(self) -> int:
        """How often the threads have had to wait for one another."""
        return int(library().threads_jobs(self.handle))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Have the pool for the block. Whoever was waiting goes next, which one lock alone would not ensure."""
        with self._next_in_line:
            self._in_use.acquire()
        try:
            yield
        finally:
            self._in_use.release()

    def place(self, jobs: Sequence[Sequence[numa.Region]]) -> None:
        """Put each share of these matrices, which are not yet written, on the node whose threads will read it."""
        if not self._nodes:
            return
        nodes = list(self._nodes)
        ranges = (each for job in jobs for each in numa.divide(job, len(nodes)))
        if all(library().prefer_node(start, end - start, nodes[share]) for start, end, share in ranges):
            log.info("the weights are divided among %d NUMA nodes", len(nodes))
        else:
            log.warning("the system refused to place weights by NUMA node; a container needs CAP_SYS_NICE for that")

    def close(self) -> None:
        library().threads_stop(self.handle)
