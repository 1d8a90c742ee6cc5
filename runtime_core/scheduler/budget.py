"""Divides each device's memory among weights, scratch, the graph cache and KV, and among the process's models."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from runtime_core.backend import DeviceKind, Limits
from runtime_core.graph import Graph, Node, ops
from runtime_core.options import defaults
from runtime_core.scheduler.choice import Candidates, Placement
from runtime_core.scheduler.opened import OpenedDevice

_HOST = "host"
_USABLE = 0.9  # of the free memory; the rest is for drivers, libraries and other programs


class _Lease(NamedTuple):
    holder: threading.Thread  # a model has one thread, which ends when the model is closed
    pooled: int
    mapped: int


_leases: WeakKeyDictionary[OpenedDevice, _Lease] = WeakKeyDictionary()


def take_lease(device: OpenedDevice, *, pooled: int, mapped: int) -> None:
    """Keep later models out of memory that this thread's model needs, though the device reports it as free.

    That is `pooled` bytes until the device's pool has taken them, and `mapped` bytes of files, which always look free.
    """
    _leases[device] = _Lease(threading.current_thread(), pooled, mapped)


def room_to_grow(device: OpenedDevice) -> int:
    """The free bytes that this thread's model may take: the rest of its own lease, or all that no other has leased."""
    free = device.pool.allocator.free_bytes()
    return max(min(free, _untaken(device)), free - _leased_to_others()[memory_of(device.placement)])


def _untaken(device: OpenedDevice) -> int:
    lease = _leases.get(device)
    return max(0, lease.pooled - device.pool.stats()["reserved_bytes"]) if lease else 0


def _leased_to_others() -> Counter[str]:
    """The bytes that look free in each memory, and that the process's other models have leased."""
    leased: Counter[str] = Counter()
    for device in filter(None, (reference() for reference in _leases.keyrefs())):  # a copy, as other threads add keys
        lease = _leases[device]
        if lease.holder.is_alive() and lease.holder is not threading.current_thread():
            leased.update(dict.fromkeys(memories_used_by(device.placement), _untaken(device) + lease.mapped))
    return leased


class MemoryBudget:
    """One model's account of planned bytes for each physical memory. It opens with the other models' leases.

    CPU backends share the host's account. An integrated device has its own, and is charged to the host's too.
    """

    def __init__(self) -> None:
        self._spent = _leased_to_others()
        self._charged: dict[str, Placement] = {}

    def charge(self, placement: Placement, nbytes: int) -> None:
        self._charged[str(placement)] = placement
        for memory in memories_used_by(placement):
            self._spent[memory] += nbytes

    def spare(self, placement: Placement) -> int:
        """The bytes that are left in the device's account. Negative if it is overspent."""
        return int(_USABLE * placement.device.free_bytes) - self._spent[memory_of(placement)]

    def affords(self, extras: Sequence[tuple[Placement, int]]) -> bool:
        """Whether these further bytes could be charged to their devices without overspending any account."""
        return all(share_of(each, extras) <= max(0, self.spare(each)) for each in self._charged.values())


def memory_of(placement: Placement) -> str:
    """The name of the account that the device's free bytes limit."""
    return _HOST if placement.is_cpu else str(placement)


def memories_used_by(placement: Placement) -> set[str]:
    """The names of the accounts that an allocation on the device is charged to."""
    return {memory_of(placement)} | ({_HOST} if placement.device.kind is DeviceKind.INTEGRATED else set())


def share_of(placement: Placement, charges: Sequence[tuple[Placement, int]]) -> int:
    """The bytes among these charges that come out of this device's account."""
    return sum(nbytes for other, nbytes in charges if memory_of(placement) in memories_used_by(other))


def scratch_bytes(nodes: Sequence[Node], limits: Limits) -> int:
    """Estimate a step's activations: the widest value for every token, and four as wide as a layer's widest.

    Experts add a hidden row and two rows of the model's width for each one that a token chooses.
    """
    widest_in_layers = max((node.width for node in nodes if not node.selected), default=0)
    experts = [x.active * (x.hidden_width + 2 * x.width) for x in nodes if isinstance(x, ops.BaseExperts)]
    return 4 * limits.tokens * (max(node.width for node in nodes) + 4 * widest_in_layers + max(experts, default=0))


def step_tokens(given: int, graph: Graph, candidates: Candidates) -> int:
    """The most tokens in a step. Unless the user chose, a model with experts gets longer steps on CPUs alone.

    Each expert sees only a share of a step's tokens, and is read from memory once for them all. An accelerator keeps
    the shorter step, since its scratch would take the memory of weights.
    """
    on_cpus = all(placements[0].is_cpu for layers, placements in candidates if layers)
    if isinstance(given, defaults.Default) and graph.expert_stages and on_cpus:
        return defaults.MAX_STEP_TOKENS_WITH_EXPERTS
    return int(given)
