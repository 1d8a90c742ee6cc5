"""A step's indices and masks, worked out on the host for a layout."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Recurrence, Step
from runtime_core_cann.lowering.layout import BLOCK_SIZE, Group, Layout

Array = NDArray[Any]


class PaddedStep:
    """A step placed in a layout's rows, with the index arrays and masks that the operators need for it.

    A padding row writes KV slot 0. A padding sequence is one token long and reads that slot. It has no
    tokens for the recurrent operations, and uses their slot 0.
    """

    def __init__(self, step: Step, layout: Layout) -> None:
        self.step = step
        self._layout = layout
        self.sequence_rows = np.array([group.tokens for group in layout.groups for _ in range(group.sequences)])
        self.first_rows = self.sequence_rows.cumsum() - self.sequence_rows
        counts = np.diff(step.starts)
        self.counts = _zero_padded(counts, layout.sequences)  # each sequence's tokens in this step
        self._past_lengths = _zero_padded(step.past_lengths, layout.sequences)
        self._last_indexes = _zero_padded(step.lengths - 1, layout.sequences)
        shifts = self.first_rows[: len(counts)] - step.starts[:-1]
        self.places = np.arange(len(step.tokens)) + shifts.repeat(counts)  # each token's row in the layout

    @cached_property
    def recurrence(self) -> Recurrence:
        assert self.step.recurrence
        return Recurrence(*(_zero_padded(column, self._layout.sequences) for column in self.step.recurrence))

    def spread(self, values: Array) -> Array:
        """Move a row for each token to that token's row of the layout. Padding rows are zeros."""
        rows = np.zeros((self._layout.tokens, *values.shape[1:]), values.dtype)
        rows[self.places] = values
        return rows

    def kept(self, values: Array) -> Array:
        """Pad a row for each selected token with zeros, to the layout's number of selected rows."""
        return _zero_padded(values, self._layout.rows)

    def written_slots(self, *, windowed: bool) -> Array:
        """The KV slot that each of the layout's rows is written to."""
        return self.spread(self.step.new_slots(BLOCK_SIZE, windowed=windowed))

    def stale_slots(self, *, windowed: bool) -> Iterator[range]:
        """The rest of each block that a sequence begins in this step and does not fill."""
        step = self.step
        last_blocks, filled = np.divmod(step.lengths, BLOCK_SIZE)
        for sequence in np.flatnonzero((filled > 0) & (last_blocks * BLOCK_SIZE >= step.past_lengths)):
            start = int(step.tables(windowed=windowed)[sequence, last_blocks[sequence]]) * BLOCK_SIZE
            yield range(start + int(filled[sequence]), start + BLOCK_SIZE)

    def read_blocks(self, group: Group, *, window: int | None, windowed: bool) -> Array:
        """A group's block tables, as [sequences, blocks].

        Beyond its own length a sequence repeats its last block, since another may hold a NaN, which no mask hides.
        """
        tables = _zero_padded(self.step.tables(windowed=windowed), self._layout.sequences)[group.members]
        indexes = self._first_blocks(group, window) + np.arange(group.length_within(window) // BLOCK_SIZE)
        return np.take_along_axis(tables, np.minimum(indexes, self._last_indexes[group.members, None] // BLOCK_SIZE), 1)

    def hidden(self, group: Group, *, two_way: Array, window: int | None) -> Array:
        """The attention mask over `read_blocks` as [sequences, tokens, length], true where a query may not see a key.

        `two_way` marks the step's sequences whose tokens also see the later ones.
        A padding row sees what its sequence's last real row sees, so that no row is wholly hidden.
        """
        keys = (self._first_blocks(group, window) * BLOCK_SIZE + np.arange(group.length_within(window)))[:, None]
        last = self._last_indexes[group.members, None]
        queries = np.minimum(self._past_lengths[group.members, None] + np.arange(group.tokens), last)[..., None]
        sees_later = _zero_padded(two_way, self._layout.sequences)[group.members, None, None]
        hidden: Array = keys > np.where(sees_later, last[..., None], queries)
        if window is not None:
            hidden |= (keys <= queries - window) | (keys >= queries + window)
        return hidden

    def _first_blocks(self, group: Group, window: int | None) -> Array:
        past = self._past_lengths[group.members, None]
        return np.maximum(0, past - window + 1) // BLOCK_SIZE if window else np.zeros_like(past)


def _zero_padded(values: Array, rows: int) -> Array:
    extended = np.zeros((rows, *values.shape[1:]), values.dtype)
    extended[: len(values)] = values
    return extended
