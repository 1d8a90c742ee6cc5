"""The last check before native code, where a wrong index would corrupt memory or end the process."""

import numpy as np

from runtime_core.backend import Limits
from runtime_core.graph import Step
from runtime_core.graph.step import Ints
from runtime_core.scheduler.kv_groups import FULL, ByGroup, tables_in

_INT32 = np.dtype(np.int32)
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
    by_group = tables_in(step)
    tables = by_group[FULL]
    for group in {**blocks, **by_group}:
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


def _check_tables(tables: Ints, blocks: int) -> None:
    _require(tables.dtype == _INT32 and tables.ndim == 2 and tables.flags.c_contiguous, "an int32 matrix of blocks")
    unsigned = tables.view(_UINT32)  # so that a negative block is a huge one
    _require(tables.size and unsigned.item(unsigned.argmax()) < blocks, "blocks that exist")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"a step needs {what}")
