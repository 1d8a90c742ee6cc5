"""Decides which KV blocks belong to which sequence. A sequence has one block table for each KV group."""

from runtime_core.engine.kv.block_pool import BlockPool, KVStorage, counters
from runtime_core.engine.kv.prefix_cache import block_key
from runtime_core.engine.kv.state_slots import StateSlots
from runtime_core.engine.sequence import BlockTable, Sequence
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_capacity import KVCapacity
from runtime_core.scheduler.kv_groups import FULL, GROUP_TYPES, RECURRENT, ByGroup


class BlockManager:
    """Fills and empties block tables from a `BlockPool` for each group, by the rules of its `KVGroup`.

    `cached_tokens` bounds each group's prefix cache. `lookahead` is the number of tokens after a block that its KV
    depends on, which is 0 but for some drafts.
    """

    def __init__(self, storage: KVStorage, cached_tokens: ByGroup | None = None, lookahead: int = 0) -> None:
        self.timeline = storage.timeline
        self._all_pools = {
            name: BlockPool(storage, group, cached_tokens[name] if cached_tokens else 0)
            for name, group in storage.kv_groups.items()
        }
        self.pools = {name: pool for name, pool in self._all_pools.items() if pool.group.is_paged}
        self._states = StateSlots(self._all_pools[RECURRENT]) if RECURRENT in self._all_pools else None
        self._block_size = storage.block_size
        self._lookahead = lookahead
        self._caches_prefixes = self.pools[FULL].max_idle_blocks > 0

    @property
    def refusal(self) -> str:
        """Why KV last failed to grow, if it ever did."""
        return next((pool.refusal for pool in self._all_pools.values() if pool.refusal), "")

    def stats(self) -> dict[str, int]:
        """The counters of every group. Those of a group that the model lacks are 0."""
        stats = {"block_size": self._block_size}
        for name, kind in GROUP_TYPES.items():
            stats |= self._all_pools[name].stats() if name in self._all_pools else counters(kind)
        return stats

    def reserve(self, sequence: Sequence, spare: int = 0) -> bool:
        """Give the sequence blocks for its tokens and `spare` more, and return whether that succeeded.

        A sequence with no blocks yet starts from its longest cached prefix, and gets all that it needs, or none.
        """
        if sequence.state and sequence.computed < sequence.state.position:  # a state cannot be taken back
            self._empty_tables(sequence)
        is_new = not sequence.tables
        if is_new and not self._admit(sequence):
            self._empty_tables(sequence)
            return False
        wanted = -(-(sequence.length + spare) // self._block_size)
        for name, pool in self.pools.items():
            if not self._advance_table(sequence, sequence.tables[name], pool, wanted):
                if is_new:
                    self._empty_tables(sequence)
                return False
        return True

    def advance(self, sequence: Sequence, past: int, position: int) -> None:
        """Note a step that took the sequence from `past` tokens, and settled its recurrent state at `position`."""
        if self._states:
            self._states.advance(sequence, past, position)

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer the prefix cache the blocks that the sequence's first `tokens` fill.

        Call it only after a finite output: a NaN in a later token of a step can spoil the KV of earlier ones.
        """
        while self._caches_prefixes and (index := sequence.published) < tokens // self._block_size:
            key = block_key(sequence, index, self._block_size, self._lookahead)
            for name, table in sequence.tables.items():
                if index >= table.dropped:
                    table.blocks[index] = self.pools[name].publish(key, table.blocks[index])
            sequence.published += 1
        if self._states:
            self._states.publish(sequence)

    def private_blocks(self, sequence: Sequence) -> dict[str, list[int]]:
        """The sequence's blocks that are not in the prefix cache, by group."""
        return {
            name: [block for block in table.blocks if block and block not in self.pools[name].prefix_cache]
            for name, table in sequence.tables.items()
        }

    def release(self, sequence: Sequence) -> None:
        """Take back all of the sequence's blocks."""
        self._empty_tables(sequence)
        for pool in self._all_pools.values():
            pool.allow_retry()

    def _admit(self, sequence: Sequence) -> bool:
        sequence.tables = {name: BlockTable() for name in self.pools}
        lengths = self._cached_prefix_lengths(sequence) if self._caches_prefixes and sequence.uses_cache else []
        states = self._states
        usable = lengths if states is None else [count for count in lengths if sequence.block_keys[count - 1] in states]
        if usable:
            self._take_cached_prefix(sequence, usable[-1])
        return states is None or states.admit(sequence, max(lengths, default=0) * self._block_size)

    def _take_cached_prefix(self, sequence: Sequence, count: int) -> None:
        sequence.published = count
        sequence.computed = count * self._block_size
        for name, pool in self.pools.items():
            table = sequence.tables[name]
            table.dropped = pool.group.first_needed(sequence.computed)
            table.blocks.extend([0] * table.dropped)
            table.blocks.extend(map(pool.prefix_cache.hold, sequence.block_keys[table.dropped : count]))

    def _cached_prefix_lengths(self, sequence: Sequence) -> list[int]:
        """The lengths in blocks of the prefixes for which every paged group has cached what the next token reads.

        A prefix ends before the first token whose output is wanted, since that token has to be computed.
        """
        counts = []
        last_missing = dict.fromkeys(self.pools, -1)
        for index in range(sequence.first_wanted // self._block_size):
            key = block_key(sequence, index, self._block_size, self._lookahead)
            last_missing |= {name: index for name, pool in self.pools.items() if key not in pool.prefix_cache.blocks}
            if last_missing[FULL] >= 0:
                break
            end = (index + 1) * self._block_size
            if any(span.whole for span in sequence.spans_within(end, end)):
                continue
            if all(last_missing[name] < pool.group.first_needed(end) for name, pool in self.pools.items()):
                counts.append(index + 1)
        return counts

    def _advance_table(self, sequence: Sequence, table: BlockTable, pool: BlockPool, wanted: int) -> bool:
        """Drop the blocks that the next step no longer reads, and extend the table towards `wanted` blocks.

        The table at once gets the most that any step of the prompt needs, so that an admitted sequence can finish.
        """
        first_needed = pool.group.first_needed(min(sequence.computed, len(sequence.tokens) - 1))
        length = min(wanted, first_needed + pool.group.most_held)
        if table.dropped < first_needed:
            # While there is room, old blocks are kept until the prefix cache has been offered them.
            first_kept = max(min(first_needed, sequence.published), first_needed - pool.max_idle_blocks)
            _drop_blocks(table, pool, before=first_kept)
            if pool.extend(table.blocks, length):
                return True
            _drop_blocks(table, pool, before=first_needed)
        return pool.extend(table.blocks, length)

    def _empty_tables(self, sequence: Sequence) -> None:
        for name, table in sequence.tables.items():
            pool = self.pools[name]
            pool.release(reversed(table.blocks) if pool.group.evicts_from_end else table.blocks)
        if self._states:
            self._states.release(sequence)
            self._states.keep_only(self.pools[FULL].prefix_cache.blocks)
        sequence.tables = {}
        sequence.computed = sequence.published = 0


def _drop_blocks(table: BlockTable, pool: BlockPool, *, before: int) -> None:
    while table.dropped < before:
        pool.release([table.blocks[table.dropped]])
        table.blocks[table.dropped] = 0
        table.dropped += 1


def reset_kv(
    scheduler: Scheduler,
    capacity: KVCapacity,
    context: int,
    cached_tokens: int | None,
    *,
    pool: str | None = None,
    lookahead: int = 0,
) -> BlockManager:
    """Free all KV, and return a manager for it.

    Each group may then grow to what fits, or to what the running sequences and the prefix cache could ever use.
    """
    fitting = capacity.most_blocks(context)
    cached, max_blocks = {}, {}
    for name, group in scheduler.kv_groups.items():
        cached[name] = group.default_cached_tokens(context) if cached_tokens is None else cached_tokens
        idle = group.cached_blocks(cached[name])
        per_sequence = min(group.blocks_for(context), group.most_held + idle)  # old blocks wait for the prefix cache
        max_blocks[name] = min(fitting[name], 1 + scheduler.limits.sequences * per_sequence + idle)
    scheduler.reset(context=context, max_blocks=max_blocks, pool=pool)
    return BlockManager(scheduler, cached, lookahead)
