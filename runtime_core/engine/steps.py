"""Lays a batch out as the flat arrays of a step."""

from array import array

import numpy as np

from runtime_core.engine.batch_scheduler import Batch
from runtime_core.graph import Recurrence, Step
from runtime_core.graph.step import Ints
from runtime_core.scheduler.kv_groups import FULL, step_fields

_INT32 = np.dtype(np.int32)


def build_step(batch: Batch, also: tuple[str, ...] = ()) -> tuple[Step, list[int]]:
    """Return the step, and where each sequence's rows end in its outputs. `also` names further outputs to compute."""
    tokens: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    starts = [0]
    past_lengths = []
    row_ends = []
    outputs = {}  # a set that keeps its order
    for sequence, count in batch:
        past = sequence.computed
        tokens += sequence.tokens[past : past + count]
        if sequence.draft:
            tokens += sequence.draft[max(0, past - len(sequence.tokens)) : max(0, past + count - len(sequence.tokens))]
        positions += range(past, past + count)
        rows += range(starts[-1] + max(0, sequence.first_wanted - past), len(tokens))
        starts.append(len(tokens))
        past_lengths.append(past)
        row_ends.append(len(rows))
        outputs[sequence.output] = True
    width = max([len(sequence.tables[FULL].blocks) for sequence, _ in batch])
    tables = {
        group: pad_tables([sequence.tables[group].blocks for sequence, _ in batch], width)
        for group in batch[0][0].tables
    }
    step = Step(
        tokens=np.array(tokens, _INT32),
        positions=np.array(positions, _INT32),
        starts=np.array(starts, _INT32),
        past_lengths=np.array(past_lengths, _INT32),
        rows=np.array(rows, _INT32),
        outputs=(*outputs, *also),
        recurrence=_recurrence(batch) if batch[0][0].state else None,
        **step_fields(tables),
    )
    return step, row_ends


def _recurrence(batch: Batch) -> Recurrence:
    """Each sequence's slots. A draft's tokens are tentative, and those that prove right are replayed later."""
    columns = []
    for sequence, count in batch:
        state = sequence.state
        assert state
        end = sequence.computed + count
        columns.append((state.source, state.spare[-1], sequence.computed - state.position, end - sequence.settled(end)))
    return Recurrence(*np.array(columns, _INT32).T.copy())


def pad_tables(tables: "list[array[int]]", width: int) -> Ints:
    """Stack block tables into one matrix, filling the short ones with block 0."""
    padded = bytearray()
    for table in tables:
        padded += table.tobytes().ljust(width * _INT32.itemsize, b"\0")
    return np.ndarray((len(tables), width), _INT32, padded)
