"""Takes one graph through the same steps on the device under test and on NumPy, and compares the outputs."""

import contextlib
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from runtime_core.backend import DeviceOptions, Limits
from runtime_core.formats import open_checkpoint
from runtime_core.graph import LOGITS, Graph, Recurrence, Step, ops
from runtime_core.models import DecoderConfig, build_decoder
from runtime_core.scheduler import Scheduler, choose_device
from runtime_core.scheduler.kv_groups import FULL, RECURRENT, KVGroup, step_fields
from runtime_core.testing.subject import Subject, expect_close, tiny_model
from runtime_core.testing.support import require_support
from runtime_core.testing.tiny import VOCAB_SIZE

_LIMITS = Limits(tokens=128, sequences=16, tentative=8)
skip_unless_supported = require_support  # its name in the first release
_PLAIN = DeviceOptions(threads=1)


class _Tables:
    """The block tables of one KV group. Blocks are handed out in a scattered order, and KV grows only when it must."""

    def __init__(self, scheduler: Scheduler, group: KVGroup) -> None:
        self.group = group
        self.by_sequence: dict[int, list[int]] = defaultdict(list)
        self._scheduler = scheduler
        self._random = random.Random(group.name)
        self._free: list[int] = []

    def grow(self, at_least: int = 1) -> None:
        """Double the group's blocks."""
        first = max(1, self._scheduler.blocks[self.group.name])
        total = first + max(at_least, first)
        self._scheduler.grow({self.group.name: total})
        self._free += range(first, total)
        self._random.shuffle(self._free)

    def for_step(self, spans: dict[int, range], width: int) -> np.ndarray:
        for sequence, span in spans.items():
            table = self.by_sequence[sequence]
            unneeded = self.group.first_needed(span.start)
            self._free += filter(None, table[:unneeded])
            table[:unneeded] = [0] * unneeded
            while len(table) * self.group.block_size < span.stop:
                table.append(self._take())
        return np.array([[*self.by_sequence[sequence], *[0] * width][:width] for sequence in spans], np.int32)

    def _take(self) -> int:
        if not self._free:
            self.grow(at_least=4)
        return self._free.pop()


class _Slots(_Tables):
    """The slots of recurrent state. A sequence's table is the one slot that it wrote last."""

    def __init__(self, scheduler: Scheduler, group: KVGroup) -> None:
        super().__init__(scheduler, group)
        self._settled: dict[int, int] = {}  # the tokens in each sequence's state

    def recurrence(self, spans: dict[int, range], most_tentative: int) -> Recurrence:
        columns = []
        for sequence, span in spans.items():
            source, settled = (self.by_sequence[sequence][0], self._settled[sequence]) if span.start else (0, 0)
            tentative = min(most_tentative, span.stop - settled)
            columns.append((source, self._take(), span.start - settled, tentative))
            self._settled[sequence] = span.stop - tentative
        for sequence, (_, target, _, _) in zip(spans, columns, strict=True):
            self._free += self.by_sequence[sequence]
            self.by_sequence[sequence] = [target]
        return Recurrence(*np.array(columns, np.int32).T.copy())


class _Side:
    """One of the pair's two schedulers, with its block tables."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    def reset(self, context: int) -> None:
        scheduler = self.scheduler
        scheduler.reset(context=context, max_blocks=1 + 4 * _LIMITS.sequences * context // scheduler.block_size)
        groups = scheduler.kv_groups.items()
        self.groups = {name: (_Tables if group.is_paged else _Slots)(scheduler, group) for name, group in groups}

    def tables(self, spans: dict[int, range], tentative: int) -> dict[str, Any]:
        """The tables and slots, as keywords of `Step`, for a step that has these positions of each sequence."""
        needed = max(-(-span.stop // self.scheduler.block_size) for span in spans.values())
        width = max(needed, *(len(self.groups[FULL].by_sequence[sequence]) for sequence in spans))
        paged = {name: tables.for_step(spans, width) for name, tables in self.groups.items() if name != RECURRENT}
        slots = self.groups.get(RECURRENT)
        recurrence = slots.recurrence(spans, tentative) if isinstance(slots, _Slots) else None
        return step_fields(paged) | {"recurrence": recurrence}


class Pair:
    """`scheduler`, `runner` and `device` are those of the device under test."""

    def __init__(self, graph: Graph, tested: Scheduler, reference: Scheduler, tolerance: float) -> None:
        self.scheduler = tested
        self.runner = self.part = tested.runners[0]  # the second is its name in the first release
        self.device = tested.devices[0]
        self._graph = graph
        self._tolerance = tolerance
        self._sides = [_Side(tested), _Side(reference)]
        self._random = np.random.default_rng(0)
        self._only_token: int | None = None
        self.reset(256)

    def reset(self, context: int) -> None:
        self.lengths: dict[int, int] = defaultdict(int)
        for side in self._sides:
            side.reset(context)

    def grow(self) -> None:
        for tables in self._sides[0].groups.values():
            tables.grow()

    def zero_kv(self) -> None:
        for side in self._sides:
            for name, tables in side.groups.items():
                side.scheduler.zero((block for table in tables.by_sequence.values() for block in table), group=name)

    def advance(self, counts: Sequence[int], rows: slice = slice(None), tentative: int = 0) -> None:
        """Give sequence i that many more tokens, in as few steps as the subject's limits allow, and compare.

        Each sequence's last `tentative` tokens may then be taken back, by lowering its entry in `lengths`.
        """
        limits = self.scheduler.limits
        pending = {sequence: count for sequence, count in enumerate(counts) if count}
        while pending:
            batch: dict[int, int] = {}
            for sequence in list(pending)[: limits.sequences]:
                if count := min(pending[sequence], limits.tokens - sum(batch.values())):
                    batch[sequence] = count
            self._step(batch, rows, tentative)
            pending = {i: left for i, count in pending.items() if (left := count - batch.get(i, 0))}

    def soil(self, counts: Sequence[int], token: int) -> None:
        """Fill the sequences' blocks with this token's KV, then start the sequences again in the same blocks."""
        self._only_token = token
        self.advance(counts)
        self._only_token = None
        self.lengths.clear()

    def _step(self, batch: dict[int, int], rows: slice, tentative: int) -> None:
        total = sum(batch.values())
        past = [self.lengths[sequence] for sequence in batch]
        lengths = {sequence: self.lengths[sequence] + count for sequence, count in batch.items()}
        kept = np.arange(total, dtype=np.int32)[rows].copy()
        fields: dict[str, Any] = {
            "tokens": self._random.integers(0, VOCAB_SIZE, total, np.int32),
            "positions": np.concatenate([np.arange(self.lengths[i], lengths[i], dtype=np.int32) for i in batch]),
            "starts": np.array([0, *accumulate(batch.values())], np.int32),
            "past_lengths": np.array(past, np.int32),
            "rows": kept,
            "outputs": tuple(self._graph.outputs),
            "inputs": {
                node.name: self._random.standard_normal((len(kept) if node.selected else total, node.width), np.float32)
                for node in self._graph.find(ops.Input)
            },
        }
        if self._only_token is not None:
            fields["tokens"][:] = self._only_token
            fields["outputs"] = ()
        spans = {sequence: range(self.lengths[sequence], lengths[sequence]) for sequence in batch}
        self.last_step, reference_step = (Step(**side.tables(spans, tentative), **fields) for side in self._sides)
        found = self.scheduler.run(self.last_step)
        wanted = self._sides[1].scheduler.run(reference_step)
        for name in wanted:
            what = f"{name!r} in a step of {list(batch.values())} tokens after {past}"
            expect_close(found[name], wanted[name], self._tolerance, what)
        self.lengths.update(lengths)


@contextlib.contextmanager
def paired(subject: Subject, graph: Graph, *, leeway: float = 1, **options: object) -> Iterator[Pair]:
    """Load the graph on both sides. `leeway` multiplies the tolerance, and `options` are the subject's."""
    with contextlib.ExitStack() as stack:
        schedulers = []
        for placement, given in ((subject.placement, subject.options(**options)), (choose_device("numpy"), _PLAIN)):
            schedulers.append(Scheduler(graph, [(1, [placement])], given, _LIMITS))
            stack.callback(schedulers[-1].close)
        yield Pair(graph, schedulers[0], schedulers[1], leeway * subject.tolerance)


@contextlib.contextmanager
def paired_model(subject: Subject, **options: object) -> Iterator[Pair]:
    with tiny_model() as path:
        checkpoint = open_checkpoint(path)
        logits = build_decoder(DecoderConfig.read(checkpoint), checkpoint).outputs[LOGITS]
        with paired(subject, Graph({LOGITS: logits}), leeway=4, **options) as pair:
            yield pair
