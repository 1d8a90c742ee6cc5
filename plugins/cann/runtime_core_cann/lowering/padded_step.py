"""A step's indices and masks, worked out on the host for a layout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph import Step, kv_slots
from runtime_core_cann.lowering.layout import BLOCK_SIZE, Group, Layout

Array = NDArray[Any]


class PaddedStep:
    """A step placed in a layout's rows, with the index arrays and masks that the operators need for it.

    A padding row writes KV slot 0. A padding sequence is one token long and reads that slot.
    """

    def __init__(self, step: Step, layout: Layout) -> None:
        self.step = step
        self._layout = layout
        sequence_rows = np.array([group.tokens for group in layout.groups for _ in range(group.sequences)])
        self._past_lengths = _zero_padded(step.past_lengths, len(sequence_rows))
        self._last_indexes = _zero_padded(step.lengths - 1, len(sequence_rows))
        self._token_sequences = np.repeat(np.arange(len(step.past_lengths)), np.diff(step.starts))
        # Each token's index among its sequence's tokens in this step.
        self._token_offsets = np.arange(len(step.tokens)) - step.starts[self._token_sequences]
        first_rows = sequence_rows.cumsum() - sequence_rows
        self.places = first_rows[self._token_sequences] + self._token_offsets  # each token's row in the layout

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
        indices = self._past_lengths[self._token_sequences] + self._token_offsets
        return self.spread(self._slots(self._token_sequences, indices, windowed))

    def read_slots(self, group: Group, *, windowed: bool) -> Array:
        """The KV slots to gather for a group, as [sequences, length].

        Beyond its own length a sequence repeats its last slot, since another slot may hold a NaN, which no mask hides.
        """
        sequences = _sequence_indexes(group)
        return self._slots(sequences, np.minimum(np.arange(group.length), self._last_indexes[sequences]), windowed)

    def hidden(self, group: Group, *, causal: bool, window: int | None) -> Array:
        """The attention mask as [sequences, tokens, length], true where a key is hidden from a query.

        A padding row sees what its sequence's last real row sees, so that no row is wholly hidden.
        """
        sequences = _sequence_indexes(group)
        keys = np.arange(group.length)
        last = self._last_indexes[sequences]
        queries = np.minimum(self._past_lengths[sequences] + np.arange(group.tokens), last)[..., None]
        hidden: Array = keys > (queries if causal else np.broadcast_to(last[..., None], queries.shape))
        if window is not None:
            hidden |= (keys <= queries - window) | (keys >= queries + window)
        return hidden

    def _slots(self, sequences: Array, indices: Array, windowed: bool) -> Array:
        tables = _zero_padded(self.step.tables(windowed=windowed), len(self._past_lengths))
        return kv_slots(tables, sequences, indices, BLOCK_SIZE)


def _sequence_indexes(group: Group) -> Array:
    return np.arange(group.first_sequence, group.first_sequence + group.sequences)[:, None]


def _zero_padded(values: Array, rows: int) -> Array:
    extended = np.zeros((rows, *values.shape[1:]), values.dtype)
    extended[: len(values)] = values
    return extended
