"""The base of the drafters for EAGLE-3, MTP and DFlash, whose heads read the target's hidden states.

A head's KV lies in the target's own blocks, so that the prefix cache, growth and preemption serve both.
"""

from abc import abstractmethod
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from runtime_core.drafts.drafters.base import DraftToken, Floats, GraphDrafter
from runtime_core.drafts.heads import HeadGraph
from runtime_core.engine.sequence import Sequence
from runtime_core.engine.steps import pad_tables
from runtime_core.errors import Error
from runtime_core.graph import Outputs, Step, ops
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import FULL

# Up to this many tokens' states may wait for the next guess, whose step computes their KV at little extra cost.
_MAX_PENDING = 32


@dataclass
class _Progress:
    """How much of a sequence the head has computed, and the target's states that it has still to take in."""

    computed: int  # tokens that have the head's KV
    pending: Floats  # [reads, tokens, width]: the target's states for the tokens after those
    failed: bool = False

    @property
    def observed(self) -> int:
        """The number of tokens that are computed or pending."""
        return self.computed + int(self.pending.shape[1])


@dataclass(kw_only=True)
class HeadInput:
    """One sequence's rows in a step of the head, a row for each token. An input is zero where it is not given."""

    sequence: Sequence
    start: int  # the position of the first row
    tokens: list[int]
    states: Floats | None = None  # the target's states for the first rows
    last_inputs: dict[str, Floats] = field(default_factory=dict)  # the graph's other inputs, for the last rows
    output_rows: int = 0  # how many of the last rows return outputs


class HeadDrafter(GraphDrafter):
    """Collects the target's states for each sequence, and runs the head on them. Subclasses make the guesses."""

    def __init__(self, scheduler: Scheduler, head: HeadGraph) -> None:
        super().__init__(scheduler)
        self.reads = tuple(head.states)
        self._head = head
        self._input_nodes = head.graph.find(ops.Input)
        self._progress: dict[Sequence, _Progress] = {}
        self._max_pending = max(1, min(_MAX_PENDING, scheduler.limits.tokens // 2))

    def observe(self, sequence: Sequence, states: Floats) -> int:
        first = sequence.computed - states.shape[1]
        progress = self._progress.get(sequence)
        if progress is not None and progress.failed:
            return progress.computed
        if progress is None or progress.observed != first:  # the sequence is new or readmitted, perhaps from the cache
            progress = self._progress[sequence] = _Progress(first, states[:, :0])
        progress.pending = np.concatenate([progress.pending, states], axis=1)
        if sequence.finished or progress.pending.shape[1] > self._max_pending:
            self._catch_up(sequence, progress)
        return progress.computed

    def keep_only(self, running: Container[Sequence]) -> None:
        self._progress = {sequence: each for sequence, each in self._progress.items() if sequence in running}

    @abstractmethod
    def _read(self, sequence: Sequence, outputs: Outputs) -> DraftToken:
        """Make a guess from the sequence's output rows. The arrays are valid only during the call."""

    def _catch_up(self, sequence: Sequence, progress: _Progress) -> None:
        """Compute the head's KV for the pending states, without guessing."""
        end = min(sequence.computed, len(sequence.tokens) - self.lookahead)
        if not sequence.finished:
            end -= 1  # the next guess needs a pending row
        while not progress.failed and progress.computed < end:
            count = min(end - progress.computed, self._scheduler.limits.tokens)
            self._run([self._pending_input(sequence, count)])

    def _can_start_draft(self, sequence: Sequence) -> bool:
        """Whether the sequence has pending states that reach its last computed token.

        They do not if it was preempted and at once readmitted with a cached prefix, which leaves its progress stale.
        """
        progress = self._progress.get(sequence)
        if progress is None or progress.failed:
            return False
        return progress.computed < progress.observed == sequence.computed

    def _pending_input(self, sequence: Sequence, count: int | None = None) -> HeadInput:
        """The rows for the sequence's pending states, or for the first `count` of them."""
        progress = self._progress[sequence]
        states = progress.pending[:, :count]
        first_token = progress.computed + self.lookahead
        tokens = sequence.tokens[first_token : first_token + states.shape[1]]
        return HeadInput(sequence=sequence, start=progress.computed, tokens=tokens, states=states)

    def _guess_from(self, inputs: list[HeadInput]) -> dict[Sequence, DraftToken]:
        """Run the head on these inputs, and return a guess for each sequence that did not fail."""
        guesses = {}
        for batch in self._batches(inputs):
            outputs = self._run(batch)
            if not outputs:
                continue
            end = 0
            for each in batch:
                end += each.output_rows
                own_rows = {name: rows[end - each.output_rows : end] for name, rows in outputs.items()}
                try:
                    guesses[each.sequence] = self._read(each.sequence, own_rows)
                except Error as error:
                    self._give_up([each], error)
        return guesses

    def _batches(self, inputs: list[HeadInput]) -> Iterator[list[HeadInput]]:
        """Divide the inputs into batches that each fit one step."""
        limits = self._scheduler.limits
        start = tokens = 0
        for index, each in enumerate(inputs):
            if tokens + len(each.tokens) > limits.tokens or index - start == limits.sequences:
                yield inputs[start:index]
                start = index
                tokens = 0
            tokens += len(each.tokens)
        if inputs:
            yield inputs[start:]

    def _run(self, batch: list[HeadInput]) -> Outputs:
        """Run one step, after which its states are no longer pending. If it fails, give up on its sequences."""
        try:
            outputs = self._scheduler.run(self._build_step(batch))
        except Error as error:
            self._give_up(batch, error)
            return {}
        for each in batch:
            progress = self._progress[each.sequence]
            count = 0 if each.states is None else each.states.shape[1]
            progress.computed += count
            progress.pending = progress.pending[:, count:]
        return outputs

    def _build_step(self, batch: list[HeadInput]) -> Step:
        starts = np.cumsum([0, *(len(each.tokens) for each in batch)], dtype=np.int32)
        inputs = {node.name: np.zeros((starts[-1], node.width), np.float32) for node in self._input_nodes}
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for each in batch:
            start = len(tokens)
            end = start + len(each.tokens)
            # The target's vocabulary may be padded beyond the head's embedding table.
            tokens += (token if token < self._head.table.rows else 0 for token in each.tokens)
            positions += range(each.start, each.start + len(each.tokens))
            rows += range(end - each.output_rows, end)
            if each.states is not None:
                for name, values in zip(self.reads, each.states, strict=False):
                    inputs[name][start : start + len(values)] = values
            for name, values in each.last_inputs.items():
                inputs[name][end - len(values) : end] = values
        tables = [each.sequence.tables[FULL].blocks for each in batch]
        return Step(
            tokens=np.array(tokens, np.int32),
            positions=np.array(positions, np.int32),
            starts=starts,
            past_lengths=np.array([each.start for each in batch], np.int32),
            block_tables=pad_tables(tables, max(map(len, tables))),
            rows=np.array(rows, np.int32),
            outputs=tuple(self._head.graph.outputs) if rows else (),
            inputs=inputs,
        )

    def _give_up(self, inputs: list[HeadInput], error: Error) -> None:
        """Stop drafting for these sequences, which go on without a draft."""
        self._warn(error)
        for each in inputs:
            self._progress[each.sequence].failed = True
