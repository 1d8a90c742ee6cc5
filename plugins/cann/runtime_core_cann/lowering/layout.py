"""The sizes of a step as the operators see them. A padded layout is the key of a captured graph."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from runtime_core.backend import KVLayout, Limits, Shape, State, round_up
from runtime_core.graph import Step

BLOCK_SIZE = 128  # the least that paged attention takes in prefill
KV_LAYOUT = KVLayout(block_size=BLOCK_SIZE, value_bytes=2, head_alignment=16, frees_old_blocks=True)
LEAST_EXTENT = 2**31
# This many padding rows are always allowed, since they cost little beside reading the weights.
_FREE_PADDING = 32


class Group(NamedTuple):
    """Consecutive sequences that share one attention call, and so have the same number of rows and KV length."""

    first_sequence: int
    first_row: int
    sequences: int
    tokens: int  # the rows of each sequence
    length: int  # the KV slots that attention reads for each sequence

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def members(self) -> slice:
        return slice(self.first_sequence, self.first_sequence + self.sequences)

    def split(self, most: int) -> Iterator["Group"]:
        """Yield the same sequences in groups of at most this many."""
        for done in range(0, self.sequences, most):
            first = self.first_sequence + done, self.first_row + done * self.tokens
            yield Group(*first, min(most, self.sequences - done), self.tokens, self.length)

    def length_within(self, window: int | None) -> int:
        """The slots that attention with this window reads, from the start of the first block that it needs."""
        return min(self.length, round_up(window + self.tokens + BLOCK_SIZE - 2, BLOCK_SIZE)) if window else self.length


class Layout(NamedTuple):
    """Every size that a plan depends on: the step's groups, its number of selected rows and its outputs."""

    groups: tuple[Group, ...]
    rows: int  # the number of rows that `SelectRows` keeps
    outputs: tuple[str, ...]

    @classmethod
    def exact(cls, step: Step) -> "Layout":
        """The layout without padding rows, for an eager step. Neighbours with equally many tokens share a group."""
        runs = []
        sequences = zip(np.diff(step.starts).tolist(), step.lengths.tolist(), strict=True)
        for tokens, run in groupby(sequences, key=lambda sequence: sequence[0]):
            lengths = [length for _, length in run]
            runs.append((len(lengths), tokens, max(lengths)))
        shape = Shape.of(step)
        return cls(_groups(runs), shape.rows, shape.outputs)

    @classmethod
    def padded(cls, step: Step, limits: Limits) -> "Layout | None":
        """The layout for a captured graph: each sequence is padded to the longest, and each size to its bucket.

        Returns None if that would waste too many rows, as in a batch that mixes prefill and decode.
        """
        tokens_per_sequence = int(np.diff(step.starts).max())
        shape = Shape.of(step)._replace(tokens=tokens_per_sequence).bucket(limits)
        if shape.sequences * shape.tokens > min(limits.tokens, 2 * len(step.tokens) + _FREE_PADDING):
            return None
        only_run = shape.sequences, shape.tokens, int(step.lengths.max())
        return cls(_groups([only_run]), shape.rows, shape.outputs)

    @property
    def tokens(self) -> int:
        return sum(group.rows for group in self.groups)

    @property
    def sequences(self) -> int:
        return sum(group.sequences for group in self.groups)


def extent(state: State) -> int:
    """The size in bytes that operators are told each buffer of KV or recurrent state has.

    A capture freezes that size, so it is more than the buffers have, and they can grow under a graph. The operators
    touch only the rows that their indexes name.
    """
    largest = max((buffer.nbytes for buffer in state.values()), default=1)
    return max(LEAST_EXTENT, 1 << (largest - 1).bit_length())


def length_bucket(length: int) -> int:
    """Round a KV length up to 128, 256, 384, 512, 768, 1024, 1536 and so on, with two buckets for each doubling."""
    return round_up(length, max(BLOCK_SIZE, (1 << (length - 1).bit_length()) // 4))


def _groups(runs: Iterable[tuple[int, int, int]]) -> tuple[Group, ...]:
    """Make groups from runs of (sequences, tokens in each, longest KV)."""
    groups = []
    sequence = 0
    row = 0
    for sequences, tokens, longest in runs:
        groups.append(Group(sequence, row, sequences, tokens, length_bucket(longest)))
        sequence = sequence + sequences
        row = row + sequences * tokens
    return tuple(groups)
