"""The last check before native code, where a wrong index would corrupt memory or end the process."""

import numpy as np

from runtime_core.backend import Program, State
from runtime_core.graph import Step

_INT32 = np.dtype(np.int32)


def validate_step(step: Step, program: Program, state: State, vocab_size: int) -> None:
    """A failure is a fault in the caller, never in a user's input."""
    vectors = (step.tokens, step.positions, step.starts, step.past_lengths, step.rows)
    tables = step.block_tables
    _require(all(a.dtype == _INT32 and a.flags.c_contiguous for a in (*vectors, tables)), "contiguous int32 arrays")
    _require(tables.ndim == 2 and all(vector.ndim == 1 for vector in vectors), "vectors, and a matrix of blocks")

    # On a decode step's few values, lists are several times faster than NumPy.
    tokens, positions, starts, past_lengths, rows = (vector.tolist() for vector in vectors)
    _require(0 < len(tokens) == len(positions) <= program.limits.tokens, "a number of tokens within the limits")
    _require(
        0 < len(past_lengths) == len(tables) <= program.limits.sequences, "a number of sequences within the limits"
    )
    _require(len(starts) == len(tables) + 1 and starts[0] == 0 and starts[-1] == len(tokens), "starts that cover it")
    _require(min(tokens) >= 0 and max(tokens) < vocab_size, "tokens in the vocabulary")
    _require(min(positions) >= 0 and max(positions) < state.context, "positions in the context")
    _require(not rows or (min(rows) >= 0 and max(rows) < len(tokens)), "rows among its tokens")
    room = min(state.context, tables.shape[1] * program.block_size)
    for past, start, stop in zip(past_lengths, starts, starts[1:], strict=False):
        _require(start < stop and 0 <= past <= room - (stop - start), "sequences that fit their blocks and the context")
    _require(tables.view(np.uint32).max() < state.blocks, "blocks that exist")  # unsigned, so negatives are huge


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"a step needs {what}")
