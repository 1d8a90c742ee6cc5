"""The loop of all requests: pick a batch, run it, hand each sequence its rows."""

import logging
from typing import Any

from runtime_core.engine.batcher import Batch, Batcher
from runtime_core.engine.blocks import Blocks
from runtime_core.engine.sequence import Sequence
from runtime_core.engine.steps import build_step
from runtime_core.errors import Error, OptionError, OutOfMemory, format_bytes
from runtime_core.scheduler import Scheduler

log = logging.getLogger(__name__)


class Engine:
    """Only the worker's thread calls it."""

    def __init__(self, scheduler: Scheduler, *, trained_context: int, kv_cache_bytes: int | None) -> None:
        self._scheduler, self._trained_context = scheduler, trained_context
        self._kv_budget = scheduler.kv_budget if kv_cache_bytes is None else kv_cache_bytes
        self._batcher = Batcher(scheduler.program.limits, Blocks(scheduler.kv, scheduler.program.block_size))

    @property
    def busy(self) -> bool:
        return bool(self._batcher.running or self._batcher.waiting)

    def add(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            sequence.fit(self._scheduler.kv.state.context)
            if not sequence.finished:
                self._batcher.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if not sequence.finished:
            sequence.cancel()
            self._batcher.remove(sequence)

    def step(self) -> None:
        if batch := self._batcher.next_batch():
            self._run(batch)

    def reset(self, context: int | None) -> int:
        """Drop all KV, which live requests compute again. Returns the context: by default, the most that fits."""
        program = self._scheduler.program
        block_bytes = max(1, sum(program.block_bytes.values()))
        max_blocks = min(self._kv_budget // block_bytes, 2**31 - 1)
        context = self._settle_context(context, room=max(0, max_blocks - 1) * program.block_size)
        while self._batcher.running:
            self._batcher.preempt_newest()
        live = self._batcher.waiting
        useful_blocks = 1 + program.limits.sequences * -(-context // program.block_size)
        self._scheduler.kv.reset(context=context, max_blocks=min(max_blocks, useful_blocks))
        self._batcher = Batcher(program.limits, Blocks(self._scheduler.kv, program.block_size))
        self.add(*live)
        return context

    def stats(self) -> dict[str, Any]:
        scheduler, blocks = self._scheduler, self._batcher.blocks
        kv = {"used_blocks": blocks.used, "total_blocks": blocks.total, "block_size": scheduler.program.block_size}
        counters = {**scheduler.stats(), "kv": kv}
        return {
            **counters,
            "requests": {"running": len(self._batcher.running), "waiting": len(self._batcher.waiting)},
            "steps": {"count": scheduler.steps, "backend_seconds": scheduler.backend_seconds},
            "devices": {str(scheduler.placement): {name: dict(values) for name, values in counters.items()}},
        }

    def close(self, reason: Error) -> None:
        for sequence in (*self._batcher.running, *self._batcher.waiting):
            if not sequence.finished:
                sequence.fail(reason)
        self._scheduler.close()

    def _run(self, batch: Batch) -> None:
        step, row_ends = build_step(batch)
        try:
            outputs = self._scheduler.run(step)
        except Error as error:
            if len(batch) == 1:
                return self._fail(batch[0][0], error)
            log.info("a step failed, so its sequences run one by one: %s", error)
            for entry in batch:  # nothing was committed
                self._run([entry])
            return

        start = 0
        for (sequence, count), end in zip(batch, row_ends, strict=True):
            sequence.computed += count
            try:
                if end > start:
                    sequence.consume(outputs[sequence.output][start:end])
                if sequence.finished:
                    self._batcher.remove(sequence)
            except Error as error:
                self._fail(sequence, error)
            start = end

    def _fail(self, sequence: Sequence, error: Error) -> None:
        self._scheduler.kv.zero(sequence.blocks)  # a NaN left there could reach the blocks' next owner
        self._batcher.remove(sequence)
        sequence.fail(error)

    def _settle_context(self, wanted: int | None, room: int) -> int:
        budget = f"{format_bytes(self._kv_budget)} of KV memory hold {room} tokens"
        if room == 0:
            raise OutOfMemory(f"{budget}; raise kv_cache_bytes, free memory, or use a smaller model")
        if wanted is None:
            if room < self._trained_context:
                log.info("the context is smaller than the model's %d: %s", self._trained_context, budget)
            return min(room, self._trained_context)
        if wanted > room:
            raise OptionError(f"ctx_size is {wanted}, but {budget}; lower ctx_size or raise kv_cache_bytes")
        if wanted > self._trained_context:
            log.warning("ctx_size is %d, but the model was trained for %d tokens", wanted, self._trained_context)
        return wanted
