"""A step's indices and masks, worked out on the host for a layout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Step, kv_slots
from runtime_core_cann.lowering.layout import BLOCK_SIZE, Group, Layout

Array = NDArray[Any]


class PaddedStep:
    """A padding row writes slot 0, and a padding sequence is one token long and reads that slot."""

    def __init__(self, step: Step, layout: Layout) -> None:
        self.step, self._layout = step, layout
        room = np.array([group.tokens for group in layout.groups for _ in range(group.sequences)])
        self._past, self._last = _extend(step.past_lengths, len(room)), _extend(step.lengths - 1, len(room))
        self._owners = np.repeat(np.arange(len(step.past_lengths)), np.diff(step.starts))
        self._ranks = np.arange(len(step.tokens)) - step.starts[self._owners]  # each token's among its sequence's
        self.places = (room.cumsum() - room)[self._owners] + self._ranks  # each token's row

    def spread(self, values: Array) -> Array:
        """From a row for each token to the layout's rows."""
        rows = np.zeros((self._layout.tokens, *values.shape[1:]), values.dtype)
        rows[self.places] = values
        return rows

    def kept(self, values: Array) -> Array:
        """From a row for each selected token to the layout's selected rows."""
        return _extend(values, self._layout.rows)

    def written_slots(self, *, windowed: bool) -> Array:
        return self.spread(self._slots(self._owners, self._past[self._owners] + self._ranks, windowed))

    def read_slots(self, group: Group, *, windowed: bool) -> Array:
        """Beyond its length a sequence repeats its last slot. Others may hold a NaN, which no mask would hide."""
        sequences = _sequences(group)
        return self._slots(sequences, np.minimum(np.arange(group.length), self._last[sequences]), windowed)

    def hidden(self, group: Group, *, causal: bool, window: int | None) -> Array:
        """[sequences, tokens, length]. A padding row sees what the last real one does, so no row is wholly hidden."""
        sequences, keys = _sequences(group), np.arange(group.length)
        last = self._last[sequences]
        queries = np.minimum(self._past[sequences] + np.arange(group.tokens), last)[..., None]
        hidden: Array = keys > (queries if causal else np.broadcast_to(last[..., None], queries.shape))
        if window is not None:
            hidden |= (keys <= queries - window) | (keys >= queries + window)
        return hidden

    def _slots(self, sequences: Array, indices: Array, windowed: bool) -> Array:
        tables = _extend(self.step.tables(windowed=windowed), len(self._past))
        return kv_slots(tables, sequences, indices, BLOCK_SIZE)


def _sequences(group: Group) -> Array:
    return np.arange(group.first_sequence, group.first_sequence + group.sequences)[:, None]


def _extend(values: Array, rows: int) -> Array:
    extended = np.zeros((rows, *values.shape[1:]), values.dtype)
    extended[: len(values)] = values
    return extended
