"""The last check before native code, where a wrong index would corrupt memory or end the process."""

import numpy as np

from runtime_core.backend import Limits
from runtime_core.graph import Step
from runtime_core.graph.step import Ints
from runtime_core.scheduler.kv_groups import FULL, RECURRENT, ByGroup, tables_in

_INT32 = np.dtype(np.int32)
_FLOAT32 = np.dtype(np.float32)
_UINT32 = np.dtype(np.uint32)


def validate_step(
    step: Step, limits: Limits, *, vocab_size: int, context: int, blocks: ByGroup, block_size: int
) -> None:
    """Raise `ValueError` if any index in the step is out of range, which is the caller's fault and never a user's.

    The checks work on lists: each step evicts the CPU's caches, and then every kind of NumPy call costs about 10 us.
    """
    lists = []
    for vector in (step.tokens, step.positions, step.starts, step.past_lengths, step.rows):
        _require(vector.dtype == _INT32 and vector.ndim == 1 and vector.flags.c_contiguous, "contiguous int32 vectors")
        lists.append(vector.tolist())
    for given in step.inputs.values():
        _require(given.dtype == _FLOAT32 and given.flags.c_contiguous, "contiguous float32 inputs")
    by_group = tables_in(step)
    tables = by_group[FULL]
    for group in {*blocks, *by_group} - {RECURRENT}:
        own = by_group.get(group, tables)
        _check_tables(own, blocks.get(group, 0))
        _require(own.shape == tables.shape, "tables of one shape")

    tokens, positions, starts, past_lengths, rows = lists
    _require(0 < len(tokens) == len(positions) <= limits.tokens, "a number of tokens within the limits")
    _require(0 < len(past_lengths) == len(tables) <= limits.sequences, "a number of sequences within the limits")
    _require(len(starts) == len(tables) + 1 and starts[0] == 0 and starts[-1] == len(tokens), "starts that cover it")
    _require(min(tokens) >= 0 and max(tokens) < vocab_size, "tokens in the vocabulary")
    _require(min(positions) >= 0 and max(positions) < context, "positions in the context")
    _require(len(rows) <= limits.tokens, "no more rows than the limit of tokens")
    _require(not rows or (min(rows) >= 0 and max(rows) < len(tokens)), "rows among its tokens")
    room = min(context, tables.shape[1] * block_size)
    for index, past in enumerate(past_lengths):
        count = starts[index + 1] - starts[index]
        _require(count > 0 and 0 <= past <= room - count, "sequences that fit their blocks and the context")
    if RECURRENT in blocks:
        _check_recurrence(step, starts, slots=blocks[RECURRENT], most_tentative=limits.tentative)


def _check_recurrence(step: Step, starts: list[int], *, slots: int, most_tentative: int) -> None:
    _require(step.recurrence, "slots for the recurrent state")
    lists = []
    for vector in step.recurrence or ():
        _require(vector.dtype == _INT32 and vector.flags.c_contiguous, "contiguous int32 vectors")
        _require(vector.shape == step.past_lengths.shape, "slots for each sequence")
        lists.append(vector.tolist())
    sources, targets, replayed, tentative = lists
    _require(min(sources) >= 0 and min(targets) > 0 and max(sources + targets) < slots, "slots that exist")
    _require(len(set(targets).difference(sources)) == len(targets), "target slots that it uses for nothing else")
    for index, (old, new) in enumerate(zip(replayed, tentative, strict=True)):
        most = min(most_tentative, old + starts[index + 1] - starts[index])
        _require(0 <= old <= most_tentative and 0 <= new <= most, "tentative tokens within the limits")


def _check_tables(tables: Ints, blocks: int) -> None:
    _require(tables.dtype == _INT32 and tables.ndim == 2 and tables.flags.c_contiguous, "an int32 matrix of blocks")
    unsigned = tables.view(_UINT32)  # so that a negative block is a huge one
    _require(tables.size and unsigned.item(unsigned.argmax()) < blocks, "blocks that exist")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"a step needs {what}")
