"""KV groups: the sets of KV buffers that share block numbers and block tables.

Each group has a name and its own rule for which blocks a sequence must keep. That rule also decides what the prefix
cache can share: a prefix can be reused if every group still has the blocks that its next token reads.

Recurrent state is a group too. Its blocks are slots, each of which holds one sequence's state at one position.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from runtime_core.backend import Program
from runtime_core.graph import Step
from runtime_core.graph.step import Ints

FULL = "full"
WINDOWED = "windowed"
RECURRENT = "recurrent"

ByGroup = Mapping[str, int]  # a number of blocks or tokens for each group's name; slots count as either

SLOTS_PER_SEQUENCE = 4  # one to read, one to write, and the states saved near its prompt's end and its answer's

_CACHED_WINDOWS = 4
_FIRST_TOKENS = 256  # what KV holds after its first growth
_LEAST_SAVED_STATES = 16  # a chat keeps three
_MOST_SAVED_STATES = 64


@dataclass(frozen=True, kw_only=True)
class KVGroup:
    """The group of layers that attend to the whole sequence, and so keep every block. Other groups override it."""

    name: ClassVar[str] = FULL
    label: ClassVar[str] = "KV"  # in messages
    counter: ClassVar[str] = "{}_blocks"  # the form of its counters' names in `LLM.stats`
    is_paged: ClassVar[bool] = True  # whether its blocks are runs of tokens, which block tables list
    tables_field: ClassVar[str] = "block_tables"  # where plugins find its tables in a `Step`
    blocks_field: ClassVar[str] = "blocks"  # where plugins find its size in a `State`
    evicts_from_end: ClassVar[bool] = True  # since a prefix with a hole in it could never be reused

    block_size: int

    @property
    def most_held(self) -> int:
        """The most blocks that one sequence needs at a time."""
        return sys.maxsize

    def first_needed(self, position: int) -> int:
        """The index of the first block that the token at this position reads. Earlier blocks may be freed."""
        return 0

    def default_cached_tokens(self, context: int) -> int:
        """How many tokens the prefix cache keeps after their requests have ended, unless the user chooses."""
        return context

    def cached_blocks(self, cached_tokens: int) -> int:
        """How many blocks the prefix cache keeps, if it is to keep this many tokens."""
        return self.blocks_for(cached_tokens)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def share(self, full_blocks: int) -> int:
        """The blocks that it gets when memory is short, and the full group has this many."""
        return full_blocks

    def next_size(self, blocks: int) -> int:
        """The number of blocks to grow to from this many."""
        return max(2 * blocks, _FIRST_TOKENS // self.block_size)

    def describe_size(self, blocks: int) -> str:
        return f"{self.label} has {blocks} blocks of {self.block_size} tokens"


@dataclass(frozen=True, kw_only=True)
class SlidingWindowGroup(KVGroup):
    """The group of layers with a sliding window, which give a block back once the window has passed it."""

    name = WINDOWED
    label = "windowed KV"
    counter = "window_{}_blocks"
    tables_field = "window_tables"
    blocks_field = "window_blocks"
    evicts_from_end = False  # a conversation goes on from its last window

    window: int
    step_tokens: int

    @property
    def most_held(self) -> int:
        # A step and the window before it may both start and end inside a block.
        return (self.window + self.step_tokens) // self.block_size + 2

    def first_needed(self, position: int) -> int:
        return max(0, position - self.window + 1) // self.block_size

    def default_cached_tokens(self, context: int) -> int:
        return min(context, _CACHED_WINDOWS * self.window)

    def share(self, full_blocks: int) -> int:
        return full_blocks // 4  # long sequences want more full blocks than that, and short ones fewer


@dataclass(frozen=True, kw_only=True)
class RecurrentGroup(KVGroup):
    """The group of recurrent layers. A sequence's need does not grow, but a slot is as large as many tokens' KV."""

    name = RECURRENT
    label = "recurrent state"
    counter = "{}_slots"
    is_paged = False
    blocks_field = "slots"

    blocks_per_slot: int  # how many of the full group's blocks take the memory of one slot
    sequences: int  # the most that run at once

    @property
    def most_held(self) -> int:
        return SLOTS_PER_SEQUENCE

    def cached_blocks(self, cached_tokens: int) -> int:
        """Saved states may take as much memory as the cached KV, within bounds."""
        matching = cached_tokens // self.block_size // self.blocks_per_slot
        return min(max(matching, _LEAST_SAVED_STATES), _MOST_SAVED_STATES) if cached_tokens else 0

    def blocks_for(self, tokens: int) -> int:
        return self.most_held

    def share(self, full_blocks: int) -> int:
        return min(full_blocks // self.blocks_per_slot, 1 + self.sequences * self.most_held + _MOST_SAVED_STATES)

    def next_size(self, blocks: int) -> int:
        return max(blocks + blocks // 4, self.most_held)  # doubling could waste gigabytes

    def describe_size(self, blocks: int) -> str:
        return f"{self.label} has {blocks} slots"


GROUP_TYPES = {kind.name: kind for kind in (KVGroup, SlidingWindowGroup, RecurrentGroup)}
_TABLES_FIELDS = {name: kind.tables_field for name, kind in GROUP_TYPES.items() if kind.is_paged}


def make_groups(
    *, block_size: int, window: int, step_tokens: int, blocks_per_slot: int = 0, sequences: int = 1
) -> dict[str, KVGroup]:
    """The groups of a model whose longest sliding window is `window`, or 0 if no windowed blocks are freed.

    `blocks_per_slot` is 0 if the model has no recurrent state.
    """
    groups = [KVGroup(block_size=block_size)]
    if window:
        groups.append(SlidingWindowGroup(block_size=block_size, window=window, step_tokens=step_tokens))
    if blocks_per_slot:
        groups.append(RecurrentGroup(block_size=block_size, blocks_per_slot=blocks_per_slot, sequences=sequences))
    return {group.name: group for group in groups}


def blocks_for_one_sequence(groups: Mapping[str, KVGroup], tokens: int) -> dict[str, int]:
    """The blocks that each group needs to hold one sequence of this length, block 0 included."""
    return {name: 1 + min(group.blocks_for(tokens), group.most_held) for name, group in groups.items()}


def in_tokens(blocks: ByGroup, block_size: int) -> ByGroup:
    """The tokens that these blocks hold. A number of slots stays as it is, here and in `in_blocks`."""
    return {name: count * block_size if GROUP_TYPES[name].is_paged else count for name, count in blocks.items()}


def in_blocks(tokens: ByGroup, block_size: int) -> ByGroup:
    return {name: -(-count // block_size) if GROUP_TYPES[name].is_paged else count for name, count in tokens.items()}


def group_of(program: Program, buffer: str) -> str:
    """The name of the group that one of a program's buffers belongs to."""
    if buffer in program.slot_bytes:
        return RECURRENT
    return WINDOWED if buffer in program.windowed else FULL


def tables_in(step: Step) -> dict[str, Ints]:
    """The block tables that a step carries, by group. A group that is left out follows the full group's tables."""
    return {name: tables for name, field in _TABLES_FIELDS.items() if (tables := getattr(step, field)) is not None}


def step_fields(tables: Mapping[str, Ints]) -> dict[str, Any]:
    """Block tables by group, as keywords of `Step`."""
    return {_TABLES_FIELDS[name]: table for name, table in tables.items()}


def state_fields(blocks: ByGroup) -> dict[str, Any]:
    """Numbers of blocks by group, as keywords of `State`."""
    return {kind.blocks_field: blocks.get(name, 0) for name, kind in GROUP_TYPES.items()}
