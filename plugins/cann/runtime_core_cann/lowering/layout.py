"""The sizes of a step as the operators see them. A padded layout is the key of a captured graph."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from runtime_core.backend import KVLayout, Limits, Shape, round_up
from runtime_core.graph import Step

BLOCK_SIZE = 16
KV_LAYOUT = KVLayout(block_size=BLOCK_SIZE, value_bytes=2, frees_old_blocks=True)
_LEAST_LENGTH = 128
_MOST_GATHERED = 2**16  # the KV slots that one attention call copies, unless a single sequence has more
_FREE_PADDING = 32  # rows that cost next to nothing beside reading the weights


class Group(NamedTuple):
    """Consecutive sequences that share one attention call."""

    first_sequence: int
    first_row: int
    sequences: int
    tokens: int  # of each
    length: int  # of each one's KV

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens


class Layout(NamedTuple):
    groups: tuple[Group, ...]
    rows: int  # that `SelectRows` keeps
    outputs: tuple[str, ...]

    @classmethod
    def exact(cls, step: Step) -> "Layout":
        runs, sequences = [], zip(np.diff(step.starts).tolist(), step.lengths.tolist(), strict=True)
        for tokens, run in groupby(sequences, key=lambda sequence: sequence[0]):
            lengths = [length for _, length in run]
            runs.append((len(lengths), tokens, max(lengths)))
        shape = Shape.of(step)
        return cls(_groups(runs), shape.rows, shape.outputs)

    @classmethod
    def padded(cls, step: Step, limits: Limits) -> "Layout | None":
        """Every sequence as long as the longest, in buckets. None if that wastes too much, as in a mixed batch."""
        shape = Shape.of(step)._replace(tokens=int(np.diff(step.starts).max())).bucket(limits)
        if shape.sequences * shape.tokens > min(limits.tokens, 2 * len(step.tokens) + _FREE_PADDING):
            return None
        return cls(_groups([(shape.sequences, shape.tokens, int(step.lengths.max()))]), shape.rows, shape.outputs)

    @property
    def tokens(self) -> int:
        return sum(group.rows for group in self.groups)


def length_bucket(length: int) -> int:
    """128, 256, 384, 512, 768, 1024, 1536 and so on: two for each doubling."""
    return round_up(length, max(_LEAST_LENGTH, (1 << (length - 1).bit_length()) // 4))


def _groups(runs: Iterable[tuple[int, int, int]]) -> tuple[Group, ...]:
    groups, sequence, row = [], 0, 0
    for sequences, tokens, longest in runs:
        length = length_bucket(longest)
        most = max(1, _MOST_GATHERED // length)
        for done in range(0, sequences, most):
            groups.append(Group(sequence + done, row + done * tokens, min(most, sequences - done), tokens, length))
        sequence, row = sequence + sequences, row + sequences * tokens
    return tuple(groups)
