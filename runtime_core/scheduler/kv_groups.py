"""KV groups: the sets of KV buffers that share block numbers and block tables.

Each group has a name and its own rule for which blocks a sequence must keep. That rule also decides what the prefix
cache can share: a prefix can be reused if every group still has the blocks that its next token reads.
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

ByGroup = Mapping[str, int]  # a number of blocks or tokens for each group's name

_CACHED_WINDOWS = 4


@dataclass(frozen=True, kw_only=True)
class KVGroup:
    """The group of layers that attend to the whole sequence, and so keep every block. Other groups override it."""

    name: ClassVar[str] = FULL
    label: ClassVar[str] = "KV"  # in messages
    stats_prefix: ClassVar[str] = ""  # of its counters in `LLM.stats`
    tables_field: ClassVar[str] = "block_tables"  # where plugins find its tables in a `Step`
    blocks_field: ClassVar[str] = "blocks"  # where plugins find its size in a `State`
    share_divisor: ClassVar[int] = 1  # when memory is short, it gets one block for this many of the full group's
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


@dataclass(frozen=True, kw_only=True)
class SlidingWindowGroup(KVGroup):
    """The group of layers with a sliding window, which give a block back once the window has passed it."""

    name = WINDOWED
    label = "windowed KV"
    stats_prefix = "window_"
    tables_field = "window_tables"
    blocks_field = "window_blocks"
    share_divisor = 4  # long sequences want more full blocks than that, and short ones fewer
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


GROUP_TYPES = {kind.name: kind for kind in (KVGroup, SlidingWindowGroup)}


def make_groups(*, block_size: int, window: int, step_tokens: int) -> dict[str, KVGroup]:
    """The groups of a model whose longest sliding window is `window`, or 0 if no windowed blocks are freed."""
    groups = [KVGroup(block_size=block_size)]
    if window:
        groups.append(SlidingWindowGroup(block_size=block_size, window=window, step_tokens=step_tokens))
    return {group.name: group for group in groups}


def blocks_for_one_sequence(groups: Mapping[str, KVGroup], tokens: int) -> dict[str, int]:
    """The blocks that each group needs to hold one sequence of this length, block 0 included."""
    return {name: 1 + min(-(-tokens // group.block_size), group.most_held) for name, group in groups.items()}


def group_of(program: Program, buffer: str) -> str:
    """The name of the group that one of a program's KV buffers belongs to."""
    return WINDOWED if buffer in program.windowed else FULL


def tables_in(step: Step) -> dict[str, Ints]:
    """The block tables that a step carries, by group. A group that is left out follows the full group's tables."""
    return {name: t for name, kind in GROUP_TYPES.items() if (t := getattr(step, kind.tables_field)) is not None}


def step_fields(tables: Mapping[str, Ints]) -> dict[str, Any]:
    """Block tables by group, as keywords of `Step`."""
    return {GROUP_TYPES[name].tables_field: table for name, table in tables.items()}


def state_fields(blocks: ByGroup) -> dict[str, Any]:
    """Numbers of blocks by group, as keywords of `State`."""
    return {kind.blocks_field: blocks.get(name, 0) for name, kind in GROUP_TYPES.items()}
