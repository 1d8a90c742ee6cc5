"""Works out how many KV blocks fit on a loaded model's devices."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from runtime_core.backend import Limits
from runtime_core.scheduler.budget import MemoryBudget, scratch_bytes, take_lease
from runtime_core.scheduler.choice import Placement
from runtime_core.scheduler.kv_groups import (
    FULL,
    RECURRENT,
    WINDOWED,
    ByGroup,
    KVGroup,
    blocks_for_one_sequence,
    in_blocks,
    in_tokens,
)
from runtime_core.scheduler.opened import OpenedDevice
from runtime_core.scheduler.runner import ModelRunner

MOST_TOKENS = 2**31 - 1  # a slot's index is an int32


class KVCapacity:
    """The room for KV. Every count of blocks includes block 0.

    With `nbytes`, KV takes at most that much over all devices, even while it grows in the pool named `pool`. Without,
    it takes what the memory budget leaves. `max_tokens` bounds each group further. Room is also kept for the KV of
    `draft_runners`, which has `draft_groups`, and follows the model's full group if `draft_shares_blocks`. KV also
    leaves the memory `resident` to mapped experts, unless there would then be no room for `planned_context` tokens.

    The model leases that memory, its scratch and the KV of one such sequence from the process's budget.
    """

    def __init__(
        self,
        runners: Sequence[ModelRunner],
        limits: Limits,
        groups: Mapping[str, KVGroup],
        *,
        nbytes: int | None,
        pool: str | None,
        max_tokens: ByGroup | None = None,
        draft_runners: Sequence[ModelRunner] = (),
        draft_groups: Mapping[str, KVGroup] | None = None,
        draft_shares_blocks: bool = False,
        resident: Sequence[tuple[Placement, int]] = (),
        planned_context: int = 0,
    ) -> None:
        self._runners = runners
        self._groups = groups
        self._block_size = groups[FULL].block_size
        self._nbytes = nbytes
        self._pool = pool
        self._max_tokens = max_tokens
        self._draft_runners = draft_runners
        self._draft_slots = (draft_groups or {}).get(RECURRENT)
        self._draft_shares_blocks = draft_shares_blocks
        self._budget = MemoryBudget()
        for device in dict.fromkeys(runner.device for runner in (*runners, *draft_runners)):
            device.pool.footprint([], pool)  # refuses an unknown pool
            self._budget.charge(device.placement, device.cache_bytes)
        pooled: Counter[OpenedDevice] = Counter()
        for parts in (runners, draft_runners):
            for device in dict.fromkeys(runner.device for runner in parts):
                own = [runner for runner in parts if runner.device is device]
                scratch = max(scratch_bytes(runner.graph.nodes, limits) for runner in own)  # one runs at a time
                self._budget.charge(device.placement, scratch + sum(runner.program.nbytes for runner in own))
                pooled[device] += scratch
        self._resident = list(resident)
        planned = blocks_for_one_sequence(groups, planned_context)
        if resident and not self._fits(planned):
            self._resident = []
        if max_tokens is None:  # else this is a draft's, which its model's lease covers
            self._lease(pooled, planned)

    def longest_context(self, *, alone: bool = True) -> int:
        """The longest sequence that fits. If not `alone`, smaller groups also get blocks for other sequences."""

        def blocks_for(full_blocks: int) -> ByGroup:
            needed = blocks_for_one_sequence(self._groups, (full_blocks - 1) * self._block_size)
            return needed if alone else self._shared_out(full_blocks, at_least=needed)

        return max(0, self._largest_fit(blocks_for) - 1) * self._block_size

    def most_blocks(self, context: int) -> ByGroup:
        """The blocks that each group may grow to. They hold at least one sequence of this context, which must fit."""
        needed = blocks_for_one_sequence(self._groups, context)
        return self._shared_out(self._largest_fit(lambda count: self._shared_out(count, needed)), needed)

    def draft_tokens(self, blocks: ByGroup) -> ByGroup:
        """The tokens that each of a draft's groups may hold while the model has these blocks."""
        matched = {} if self._draft_shares_blocks else blocks
        tokens = {name: matched.get(name, blocks[FULL]) * self._block_size for name in (FULL, WINDOWED)}
        if slots := self._draft_slots:
            tokens[RECURRENT] = max(1 + slots.most_held, slots.share(-(-tokens[FULL] // slots.block_size)))
        return tokens

    def _lease(self, scratch: Mapping[OpenedDevice, int], blocks: ByGroup) -> None:
        buffers = self._buffers(blocks)
        for device, nbytes in scratch.items():
            kv = sum(sum(sizes) for owner, sizes in buffers if owner is device)
            mapped = sum(size for placement, size in self._resident if placement is device.placement)
            take_lease(device, pooled=nbytes + min(kv, self._nbytes or kv), mapped=mapped)

    def _buffers(self, blocks: ByGroup) -> list[tuple[OpenedDevice, list[int]]]:
        """For each runner, its device and the sizes of its buffers when the model has these blocks."""
        tokens = dict.fromkeys(self._runners, in_tokens(blocks, self._block_size))
        tokens |= dict.fromkeys(self._draft_runners, self.draft_tokens(blocks))
        return [
            (runner.device, list(runner.kv.sizes(in_blocks(held, runner.program.block_size)).values()))
            for runner, held in tokens.items()
        ]

    def _shared_out(self, full_blocks: int, at_least: ByGroup) -> ByGroup:
        return {name: max(at_least[name], group.share(full_blocks)) for name, group in self._groups.items()}

    def _largest_fit(self, blocks_for: Callable[[int], ByGroup]) -> int:
        """The largest number of full blocks whose `blocks_for` fits, or 0."""
        counts = range(1, MOST_TOKENS // self._block_size + 1)
        return bisect_left(counts, True, key=lambda count: not self._fits(blocks_for(count)))

    def _fits(self, blocks: ByGroup) -> bool:
        if self._max_tokens:
            allowed = in_blocks(self._max_tokens, self._block_size)
            if any(count > allowed[name] for name, count in blocks.items()):
                return False
        buffers = self._buffers(blocks)
        for device, sizes in buffers:
            largest = device.placement.device.largest_allocation
            if largest and max(sizes, default=0) > largest:
                return False
        if self._nbytes is None:
            return self._budget.affords([(device.placement, sum(sizes)) for device, sizes in buffers] + self._resident)
        return sum(device.pool.footprint(sizes, self._pool) for device, sizes in buffers) <= self._nbytes
