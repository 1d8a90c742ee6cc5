"""The work of one pass through a graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.graph.graph import Graph
from runtime_core.graph.ops import Input, Recurrent

Ints = NDArray[np.int32]
Outputs = dict[str, NDArray[Any]]


class Recurrence(NamedTuple):
    """Where each sequence's recurrent state is read and written. Every member has an entry for each sequence.

    A slot holds a state, and the inputs of some tentative tokens after it, such as a draft's. A sequence's tokens are
    the first `replayed` of its source's tentative ones, and then its tokens in the step. The last `tentative` of those
    go into the target as inputs, and the others into its state. No source is changed, so a step can be run again.
    """

    sources: Ints  # slot 0 stands for a state of zeros, whatever it holds
    targets: Ints
    replayed: Ints
    tentative: Ints


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Step:
    """New tokens of one or more sequences, end to end, as contiguous int32 host arrays.

    One type serves prefill, decode and mixed batches. The scheduler validates it before a backend sees it.
    """

    tokens: Ints  # [tokens]: their ids
    positions: Ints  # [tokens]: each one's position in its sequence, for RoPE
    starts: Ints  # [sequences + 1]: where each sequence's tokens begin, then the total
    past_lengths: Ints  # [sequences]: tokens already in each sequence's KV
    block_tables: Ints  # [sequences, blocks]: each sequence's KV blocks in order, padded with block 0
    rows: Ints  # the indexes of the tokens that `SelectRows` keeps
    outputs: tuple[str, ...]  # the graph's outputs to return
    inputs: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)  # the rows of each `Input` node
    window_tables: Ints | None = None  # like `block_tables`; read it through `tables`
    recurrence: Recurrence | None = None  # for a graph with `Recurrent` nodes

    @classmethod
    def padding(cls, graph: Graph, tokens: int) -> "Step":
        """A step for warming up, which touches only block 0 and slot 0. `tokens` must not exceed the block size."""
        zero = np.zeros(1, np.int32)
        return cls(
            tokens=np.zeros(tokens, np.int32),
            positions=np.arange(tokens, dtype=np.int32),
            starts=np.array([0, tokens], np.int32),
            past_lengths=zero,
            block_tables=zero[None],
            rows=zero,
            outputs=(),
            inputs={x.name: np.zeros((1 if x.selected else tokens, x.width), np.float32) for x in graph.find(Input)},
            recurrence=Recurrence(zero, zero, zero, zero) if graph.find(Recurrent) else None,
        )

    def tables(self, *, windowed: bool) -> Ints:
        """The block tables of a KV buffer. If it is in `Program.windowed`, the blocks behind the window may be 0."""
        return self.window_tables if windowed and self.window_tables is not None else self.block_tables

    def slots(self, sequence: int, block_size: int, *, windowed: bool = False) -> Ints:
        """The KV slot of each of a sequence's tokens, from its first to the last of this step."""
        return kv_slots(self.tables(windowed=windowed), sequence, np.arange(self.lengths[sequence]), block_size)

    def new_slots(self, block_size: int, *, windowed: bool = False) -> Ints:
        """The KV slot that each of the step's tokens is written to."""
        sequences = np.arange(len(self.past_lengths)).repeat(self.starts[1:] - self.starts[:-1])
        indexes = np.arange(len(sequences)) + (self.past_lengths - self.starts[:-1])[sequences]
        return kv_slots(self.tables(windowed=windowed), sequences, indexes, block_size)

    @property
    def lengths(self) -> Ints:
        """The tokens in each sequence's KV after this step."""
        return self.past_lengths + (self.starts[1:] - self.starts[:-1])


def kv_slots(tables: Ints, sequences: int | NDArray[Any], indexes: NDArray[Any], block_size: int) -> Ints:
    """The slot of token `indexes[i]` of sequence `sequences[i]`: its row in a KV buffer that has one for each token."""
    blocks, offsets = np.divmod(indexes, block_size)
    return np.asarray(tables[sequences, blocks] * block_size + offsets, np.int32)
