"""Finds Linux's NUMA nodes, and divides matrices among them as native/threads.c divides their work."""

import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_CPUS = Path("/sys/devices/system/cpu")
_MOST_SHARES = 16  # as in native/threads.h

Nodes = dict[int, list[int]]  # the CPUs of each node


class Region(NamedTuple):
    """Where a packed matrix lies."""

    address: int
    nbytes: int
    rows: int


def nodes_for(threads: int) -> Nodes:
    """The nodes that this process may run on, or none if the cores of one are enough for the threads."""
    online = _CPUS.parent / "node/online"
    if not online.exists() or online.read_text().strip().isdecimal():  # one node
        return {}
    nodes: Nodes = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        for link in _CPUS.glob(f"cpu{cpu}/node[0-9]*"):
            nodes.setdefault(int(link.name.removeprefix("node")), []).append(cpu)
    spans_nodes = 1 < len(nodes) <= _MOST_SHARES and threads > max(map(_count_cores, nodes.values()))
    return nodes if spans_nodes else {}


def share_of_each_cpu(nodes: Nodes) -> bytes:
    shares = {cpu: share for share, cpus in enumerate(nodes.values()) for cpu in cpus}
    return bytes(shares.get(cpu, 0) for cpu in range(max(shares, default=-1) + 1))


def divide(job: Sequence[Region], shares: int) -> Iterator[tuple[int, int, int]]:
    """Cut the matrices' rows into equal shares. Yield the start and end of each run of whole pages, with its share."""
    total = sum(region.rows for region in job)
    before = 0
    for address, nbytes, rows in job:
        for share in range(shares):
            bounds = (min(max(total * edge // shares - before, 0), rows) for edge in (share, share + 1))
            start, end = ((address + nbytes * row // rows) // mmap.PAGESIZE * mmap.PAGESIZE for row in bounds)
            if start < end:
                yield start, end, share
        before += rows


def _count_cores(cpus: list[int]) -> int:
    return len({(_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})
