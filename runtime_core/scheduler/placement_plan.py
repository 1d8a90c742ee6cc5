"""One attempt at placing a graph: the device of each stage, and the memory that this takes."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from runtime_core.backend import Limits
from runtime_core.errors import DeviceError, OptionError, OutOfMemory, cause_of, format_bytes
from runtime_core.graph import Graph, Node, Weight, ops
from runtime_core.graph.graph import windows_of
from runtime_core.scheduler.budget import MemoryBudget, memories_used_by, memory_of, scratch_bytes, share_of
from runtime_core.scheduler.choice import Placement
from runtime_core.scheduler.kv_groups import FULL, RECURRENT, WINDOWED, blocks_for_one_sequence, in_tokens, make_groups
from runtime_core.scheduler.opened import OpenedDevice
from runtime_core.scheduler.units import Unit

Stage = Sequence[Node]


class PlacementPlan:
    """Gives each unit the first of its candidate devices that can run it, natively or decomposed, and has room.

    A device has room if it can also hold KV for `context` tokens. The last candidate only has to hold the weights,
    and there the context shrinks to what is left. `parts` is the result: each run of stages, with its device.

    KV is counted in blocks of `block_size` tokens, by default the first device's. `broken` has the devices that failed
    to open, with the causes, so that no later plan waits for them again.
    """

    def __init__(
        self,
        graph: Graph,
        open_device: Callable[[Placement], OpenedDevice],
        units: Sequence[Unit],
        *,
        limits: Limits,
        context: int,
        block_size: int | None,
        broken: dict[str, str],
    ) -> None:
        self.reasons: dict[str, str] = dict(broken)  # why each device was first passed over
        self.falls_back_to_a_cpu = False  # whether a CPU took a stage that an earlier candidate turned down
        self.mapped: list[Weight] = []  # the experts that a CPU reads from their file, in place of a copy
        self._graph = graph
        self._limits = limits
        self._open = open_device
        self._context = context
        self._scratch = scratch_bytes(graph.nodes, limits)
        self.block_size = block_size or 0
        window = max(graph.windows.values(), default=0)
        self._make_groups = partial(make_groups, window=window, step_tokens=limits.tokens, blocks_per_slot=1)
        self._budget = MemoryBudget()  # everything but KV
        self._token_bytes: dict[OpenedDevice, Counter[str]] = {}  # a token's KV on each device, by group
        self._weight_bytes: Counter[str] = Counter()  # by memory
        self._full_memories: set[str] = set()
        self._broken = broken
        self._devices: dict[int, OpenedDevice] = {}  # by stage

        for unit in units:
            self._devices |= dict.fromkeys(unit.stages, self._place(unit))
        self.parts: list[tuple[OpenedDevice, range]] = []
        for device, run in groupby(range(len(graph.stages)), self._devices.__getitem__):
            indexes = list(run)
            self.parts.append((device, range(indexes[0], indexes[-1] + 1)))

    def __str__(self) -> str:
        """The plan as the user would write it for `device`, followed by any experts that are apart from their layer."""
        graph = self._graph
        others = [index for index in range(len(graph.stages)) if index not in graph.expert_stages]
        runs = [(device, list(run)) for device, run in groupby(others, self._devices.__getitem__)]
        layers = set(others[1:-1])
        text = ",".join(f"{device.name}={len(layers.intersection(run))}" for device, run in runs)
        apart = Counter(device.name for device in self._devices_of_experts_apart())
        moved = " and ".join(f"of {count} layer{'s' * (count > 1)} on {name}" for name, count in apart.items())
        return (text if len(runs) > 1 else runs[0][0].name) + (f" with the experts {moved}" if moved else "")

    @property
    def offloads_experts(self) -> bool:
        """Whether a CPU runs the experts of a layer whose mixer is elsewhere."""
        return any(device.placement.is_cpu for device in self._devices_of_experts_apart())

    @property
    def resident(self) -> list[tuple[Placement, int]]:
        """The host's memory to keep free for the `mapped` experts: all that they need if they fit, and else none."""
        return [(self._host, self._mapped_bytes)] if self.mapped and not self.shortfall else []

    @property
    def shortfall(self) -> int:
        """The bytes of the `mapped` experts for which the host has no memory, beside the rest and the context's KV."""
        if not self.mapped:
            return 0
        spare = self._budget.spare(self._host) - share_of(self._host, self._placed_kv(self._context))
        return max(0, self._mapped_bytes - max(0, spare))

    def check_kv_type(self, kv_type: str | None) -> None:
        """Refuse a device that would hold KV in another type than the one that the user named."""
        for device, token_bytes in self._token_bytes.items():
            if token_bytes.total() and kv_type not in (None, device.kv_layout.kv_type):
                remedy = f"leave kv_type (--kv-type) out to get {device.kv_layout.kv_type}, or use the device cpu"
                raise OptionError(f"{device.name} cannot store KV as {kv_type}", remedy=remedy)

    def longest_context(self, at_most: int) -> int:
        """The longest context whose KV fits beside the rest, up to `at_most` tokens."""
        contexts = range(1, at_most + 1)
        resident = self.resident
        return bisect_left(contexts, True, key=lambda n: not self._budget.affords(self._placed_kv(n) + resident))

    @property
    def _host(self) -> Placement:
        return next(device.placement for device, _ in self.parts if device.placement.is_cpu)

    @property
    def _mapped_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.mapped)

    def _devices_of_experts_apart(self) -> list[OpenedDevice]:
        """For each layer whose experts are not with its mixer, their device."""
        stages = sorted(self._graph.expert_stages)
        return [self._devices[stage] for stage in stages if self._devices[stage] is not self._devices[stage - 1]]

    def _usable(self, placements: Sequence[Placement]) -> list[Placement]:
        return [placement for placement in placements if str(placement) not in self._broken]

    def _place(self, unit: Unit) -> OpenedDevice:
        nodes = [node for index in unit.stages for node in self._graph.stages[index]]
        refusal = None
        only_backend = next((node.backend for node in nodes if isinstance(node, ops.Opaque)), None)
        for placement in self._usable(unit.placements):
            last_resort = memory_of(placement) == memory_of(unit.placements[-1])
            if memory_of(placement) in self._full_memories and not last_resort:
                continue
            try:
                device = self._open(placement)
            except DeviceError as error:
                if placement is unit.placements[-1]:
                    raise
                self._broken[str(placement)] = self.reasons[str(placement)] = cause_of(error)
                continue
            if refusal := device.refusal(nodes):
                if only_backend in (None, placement.plugin.name):
                    self.reasons.setdefault(device.name, refusal)
            elif self._take_room(device, device.nodes_to_run(nodes), own_part=unit.own_part, last_resort=last_resort):
                self.falls_back_to_a_cpu |= placement.is_cpu and placement is not self._usable(unit.placements)[0]
                return device
        others = [node for index in set(unit.stages) - self._graph.expert_stages for node in self._graph.stages[index]]
        if refusal and others and not device.refusal(others):  # it lacks only the experts
            remedy = "run the experts on the CPU with cpu_moe (--cpu-moe), or a draft's with draft_device"
            raise DeviceError(refusal, remedy=remedy)
        raise DeviceError(refusal, remedy=f"choose another device, such as {only_backend or 'numpy'}")

    def _take_room(self, device: OpenedDevice, nodes: Stage, *, own_part: bool, last_resort: bool) -> bool:
        """Charge the nodes to the device, or return False if it is full."""
        placement = device.placement
        memory = memory_of(placement)
        weights = device.memory_needed(nodes)
        fixed = weights + (scratch_bytes(nodes, self._limits) if own_part else 0)
        if device not in self._devices.values():
            fixed += self._scratch + device.cache_bytes
        token_bytes = _token_bytes(device, nodes, self._limits)
        self.block_size = self.block_size or device.kv_layout.block_size
        if last_resort:
            if self._weight_bytes[memory] + weights > placement.device.free_bytes:
                raise self._too_large(device)
        else:
            kv = share_of(placement, self._placed_kv(self._context)) + self._kv_bytes(token_bytes, self._context)
            if fixed + kv > self._budget.spare(placement):
                self._full_memories.add(memory)
                free = format_bytes(placement.device.free_bytes)
                self.reasons.setdefault(device.name, f"{device.name} has only {free} free")
                return False
        self._budget.charge(placement, fixed)
        self._weight_bytes.update(dict.fromkeys(memories_used_by(placement), weights))
        self._token_bytes.setdefault(device, Counter()).update(token_bytes)
        for node in nodes:
            if isinstance(node, ops.BaseExperts) and placement.is_cpu and not device.memory_needed([node]):
                self.mapped += [weight.origin for weight in node.weights]
        return True

    def _placed_kv(self, context: int) -> list[tuple[Placement, int]]:
        """The bytes that one sequence's KV takes on each device, for the stages placed so far."""
        return [(device.placement, self._kv_bytes(each, context)) for device, each in self._token_bytes.items()]

    def _kv_bytes(self, token_bytes: Counter[str], context: int) -> int:
        blocks = blocks_for_one_sequence(self._make_groups(block_size=self.block_size), context)
        return sum(count * token_bytes[name] for name, count in in_tokens(blocks, self.block_size).items())

    def _too_large(self, device: OpenedDevice) -> OutOfMemory:
        stages = self._graph.stages
        unplaced = [node for index, stage in enumerate(stages) if index not in self._devices for node in stage]
        needed = self._weight_bytes[memory_of(device.placement)] + device.memory_needed(device.nodes_to_run(unplaced))
        free = device.placement.device.free_bytes
        has_own_experts = self._graph.expert_stages and not device.placement.is_cpu
        split = "keep the experts on the CPU with cpu_moe (--cpu-moe)" if has_own_experts else None
        cause = f"the weights need up to {format_bytes(needed)} on {device.name}, which has {format_bytes(free)} free"
        file = "a smaller file"
        codebooks = sorted({weight.type.name for weight in self._graph.weights if weight.type.is_codebook})
        if codebooks and needed > 1.1 * self._graph.nbytes:
            cause += f", since it widens {', '.join(codebooks)}"
            file = "a file in a type such as Q4_K_M"
        return OutOfMemory(cause, remedy=f"use {file}, free memory, or {split or 'split the layers across devices'}")


def _token_bytes(device: OpenedDevice, nodes: Stage, limits: Limits) -> Counter[str]:
    """The bytes of one token's KV for these nodes on this device, and of one slot of their state, by group."""
    windowed = windows_of(nodes) if device.kv_layout.frees_old_blocks else {}
    by_group: Counter[str] = Counter()
    for node in nodes:
        by_group[WINDOWED if node in windowed else FULL] += device.kv_layout.token_bytes(node)
        if isinstance(node, ops.Recurrent):
            by_group[RECURRENT] += 4 * node.state_floats(limits.tentative)
    return by_group
