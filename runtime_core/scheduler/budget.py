"""Divides each device's memory among weights, scratch, the graph cache and KV."""

from collections import Counter
from collections.abc import Sequence

from runtime_core.backend import DeviceKind, Limits
from runtime_core.graph import Graph, Node, ops
from runtime_core.options import defaults
from runtime_core.scheduler.choice import Candidates, Placement

_HOST = "host"
_USABLE = 0.9  # of the free memory; the rest is for drivers, libraries and other programs


class MemoryBudget:
    """An account of planned bytes for each physical memory.

    CPU backends share the host's account. An integrated device has its own, and is charged to the host's too.
    """

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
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
