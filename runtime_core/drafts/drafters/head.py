"""A drafter that reads the target's hidden states.

Its KV lies in the target's own blocks, so that the prefix cache, growth and preemption serve both.
"""

from abc import abstractmethod
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from runtime_core.drafts.drafters.base import DraftToken, Floats, GraphDrafter
from runtime_core.drafts.heads import Head
from runtime_core.engine.sequence import Sequence
from runtime_core.engine.steps import pad_tables
from runtime_core.errors import Error
from runtime_core.graph import Outputs, Step, ops
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import FULL

_MOST_WAITING = 32  # tokens; they wait for the next guess, whose step takes them at little cost


@dataclass
class Track:
    """How far the draft has followed a sequence."""

    start: int  # its KV is there up to here
    waiting: Floats  # the states from there on
    failed: bool = False

    @property
    def end(self) -> int:
        return self.start + int(self.waiting.shape[1])


@dataclass(kw_only=True)
class Rows:
    """A sequence's share of one of the draft's steps."""

    sequence: Sequence
    start: int
    tokens: list[int]
    states: Floats | None = None  # of the first rows; every input is zero where it is not given
    last_inputs: dict[str, Floats] = field(default_factory=dict)  # of the last rows
    wanted: int = 0  # the last rows whose outputs are returned


class HeadDrafter(GraphDrafter):
    def __init__(self, scheduler: Scheduler, head: Head) -> None:
        super().__init__(scheduler)
        self._head, self.reads = head, tuple(head.states)
        self._inputs = head.graph.find(ops.Input)
        self._tracks: dict[Sequence, Track] = {}
        self._most_waiting = max(1, min(_MOST_WAITING, scheduler.limits.tokens // 2))

    def observe(self, sequence: Sequence, states: Floats) -> int:
        first, track = sequence.computed - states.shape[1], self._tracks.get(sequence)
        if track is not None and track.failed:
            return track.start
        if track is None or track.end != first:  # it arrives, perhaps with a cached prefix
            track = self._tracks[sequence] = Track(first, states[:, :0])
        track.waiting = np.concatenate([track.waiting, states], axis=1)
        if sequence.finished or track.waiting.shape[1] > self._most_waiting:
            end = min(sequence.computed, len(sequence.tokens) - self.lookahead) - (not sequence.finished)
            while not track.failed and track.start < end:  # but for one row, which a guess needs
                self._run([self._take(sequence, min(end - track.start, self._scheduler.limits.tokens))])
        return track.start

    def keep_only(self, running: Container[Sequence]) -> None:
        self._tracks = {sequence: track for sequence, track in self._tracks.items() if sequence in running}

    @abstractmethod
    def _read(self, sequence: Sequence, outputs: Outputs) -> DraftToken:
        """From the sequence's wanted rows, which are valid only during the call."""

    def _has_news(self, sequence: Sequence) -> bool:
        """A track is stale if its sequence was preempted and at once readmitted, with a cached prefix."""
        track = self._tracks.get(sequence)
        return track is not None and not track.failed and track.start < track.end == sequence.computed

    def _take(self, sequence: Sequence, count: int | None = None) -> Rows:
        """The waiting rows, or the first of them."""
        track = self._tracks[sequence]
        states, first = track.waiting[:, :count], track.start + self.lookahead
        tokens = sequence.tokens[first : first + states.shape[1]]
        return Rows(sequence=sequence, start=track.start, tokens=tokens, states=states)

    def _guesses(self, shares: list[Rows]) -> dict[Sequence, DraftToken]:
        guesses = {}
        for batch in self._batches(shares):
            outputs, end = self._run(batch), 0
            for share in batch if outputs else ():
                end += share.wanted
                own = {name: rows[end - share.wanted : end] for name, rows in outputs.items()}
                try:
                    guesses[share.sequence] = self._read(share.sequence, own)
                except Error as error:
                    self._give_up([share], error)
        return guesses

    def _batches(self, shares: list[Rows]) -> Iterator[list[Rows]]:
        limits, start, tokens = self._scheduler.limits, 0, 0
        for index, share in enumerate(shares):
            if tokens + len(share.tokens) > limits.tokens or index - start == limits.sequences:
                yield shares[start:index]
                start, tokens = index, 0
            tokens += len(share.tokens)
        if shares:
            yield shares[start:]

    def _run(self, batch: list[Rows]) -> Outputs:
        try:
            outputs = self._scheduler.run(self._step(batch))
        except Error as error:
            self._give_up(batch, error)
            return {}
        for share in batch:
            track, count = self._tracks[share.sequence], 0 if share.states is None else share.states.shape[1]
            track.start, track.waiting = track.start + count, track.waiting[:, count:]
        return outputs

    def _step(self, batch: list[Rows]) -> Step:
        starts = np.cumsum([0, *(len(share.tokens) for share in batch)], dtype=np.int32)
        inputs = {node.name: np.zeros((starts[-1], node.width), np.float32) for node in self._inputs}
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for share in batch:
            for name, values in zip(self.reads, () if share.states is None else share.states, strict=False):
                inputs[name][len(tokens) :][: len(values)] = values
            tokens += (token if token < self._head.table.rows else 0 for token in share.tokens)  # padding aside
            for name, values in share.last_inputs.items():
                inputs[name][len(tokens) - len(values) : len(tokens)] = values
            positions += range(share.start, share.start + len(share.tokens))
            rows += range(len(tokens) - share.wanted, len(tokens))
        tables = [share.sequence.tables[FULL].blocks for share in batch]
        return Step(
            tokens=np.array(tokens, np.int32),
            positions=np.array(positions, np.int32),
            starts=starts,
            past_lengths=np.array([share.start for share in batch], np.int32),
            block_tables=pad_tables(tables, max(map(len, tables))),
            rows=np.array(rows, np.int32),
            outputs=tuple(self._head.graph.outputs) if rows else (),
            inputs=inputs,
        )

    def _give_up(self, shares: list[Rows], error: Error) -> None:
        self._warn(error)
        for share in shares:
            self._tracks[share.sequence].failed = True
