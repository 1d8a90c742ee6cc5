"""Lays a batch out as the flat arrays of a step."""

import numpy as np

from runtime_core.engine.batcher import Batch
from runtime_core.graph import Step


def build_step(batch: Batch) -> tuple[Step, list[int]]:
    """The step, and where each sequence's rows end in its outputs."""
    tokens: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    starts, past_lengths, row_ends = [0], [], []
    tables = np.zeros((len(batch), max(len(sequence.blocks) for sequence, _ in batch)), np.int32)
    for index, (sequence, count) in enumerate(batch):
        past = sequence.computed
        tokens += sequence.tokens[past : past + count]
        positions += range(past, past + count)
        rows += range(starts[-1] + max(0, sequence.first_wanted - past), len(tokens))
        starts.append(len(tokens))
        past_lengths.append(past)
        row_ends.append(len(rows))
        tables[index, : len(sequence.blocks)] = sequence.blocks
    step = Step(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        starts=np.array(starts, np.int32),
        past_lengths=np.array(past_lengths, np.int32),
        block_tables=tables,
        rows=np.array(rows, np.int32),
        outputs=tuple({sequence.output for sequence, _ in batch}),
    )
    return step, row_ends
