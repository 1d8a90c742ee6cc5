"""The loop that serves all requests: pick a batch, run it, and hand each sequence its outputs."""

import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from runtime_core.backend import DeviceKind
from runtime_core.engine.batch_scheduler import Batch, BatchScheduler
from runtime_core.engine.kv.block_manager import BlockManager, reset_kv
from runtime_core.engine.sequence import NonFiniteLogits, Sequence
from runtime_core.engine.speculation import Speculation
from runtime_core.engine.step_inputs import StepInputs
from runtime_core.engine.steps import build_step
from runtime_core.errors import Error, ModelError, OptionError, OutOfMemory, format_bytes
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import SLOTS_PER_SEQUENCE

log = logging.getLogger(__name__)

_CPU_PREFILL_BESIDE_DECODE = 128  # tokens: enough to keep a CPU's arithmetic busy, where a GPU wants many more


class Engine:
    """Owns the live sequences of one model. Only the `Worker`'s thread may call it, except for `occupancy`."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        model: str,
        speculator: Speculation | None,
        trained_context: int,
        kv_cache_bytes: int | None,
        prefix_cache_tokens: int | None,
        inputs: Iterable[StepInputs] = (),
    ) -> None:
        self._inputs = list(inputs)
        self.scheduler = scheduler
        self._model = model
        self._speculator = speculator
        self._trained_context = trained_context
        self._kv_cache_bytes = kv_cache_bytes
        self._prefix_cache_tokens = prefix_cache_tokens
        self._batches = self._new_batch_scheduler()

    @property
    def busy(self) -> bool:
        return bool(self._batches.running or self._batches.waiting)

    def add(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            sequence.fit(self.scheduler.context)
            if not sequence.finished:
                self._batches.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if not sequence.finished:
            sequence.cancel()
            self._batches.remove(sequence)
            self._forget_drafts()

    def step(self) -> None:
        batch = self._batches.next_batch()
        if batch and self._speculator:
            batch = self._speculator.extend(batch, self._batches.blocks, self.scheduler.limits.tokens)
            started = time.perf_counter()
            self._run(batch)
            self._speculator.learn(time.perf_counter() - started)
        elif batch:
            self._run(batch)
        self._forget_drafts()

    def reset(self, context: int | None, pool: str | None = None) -> int:
        """Free all KV, which live requests compute again. Returns the context size: by default, the most that fits."""
        capacity = self.scheduler.kv_capacity(self._kv_cache_bytes, pool)
        context = self._settle_context(context, room=capacity.longest_context(alone=context is not None))
        while self._batches.running:
            self._batches.preempt_newest()
        live = self._batches.waiting
        self._batches = self._new_batch_scheduler()
        try:
            self._forget_drafts()
            lookahead = 0
            if self._speculator:  # first, since the draft may share a memory pool with the model
                self._speculator.reset(context, capacity.draft_tokens(capacity.most_blocks(context)))
                lookahead = self._speculator.lookahead
            self._batches.blocks = reset_kv(
                self.scheduler, capacity, context, self._prefix_cache_tokens, pool=pool, lookahead=lookahead
            )
        finally:
            self.add(*live)
        return context

    def occupancy(self) -> dict[str, Any]:
        """The groups `kv` and `requests` of `stats`. Any thread may call this, since it reads only lengths."""
        batches = self._batches
        requests = {"running": len(batches.running), "waiting": len(batches.waiting)}
        return {"kv": batches.blocks.stats(), "requests": requests}

    def stats(self) -> dict[str, Any]:
        occupancy = self.occupancy()
        devices = self.scheduler.stats()
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for groups in devices.values():
            for name, counters in groups.items():
                totals[name].update(counters)
        backend_seconds = sum(runner.backend_seconds for runner in self.scheduler.runners)
        images = {name: count for source in self._inputs for name, count in source.stats().items()}
        return {
            **{name: dict(counters) for name, counters in totals.items()},
            **occupancy,
            "steps": {"count": self.scheduler.steps, "backend_seconds": backend_seconds},
            **({"draft": self._speculator.stats()} if self._speculator else {}),
            **({"images": images} if images else {}),
            "devices": {name: {**groups, "kv": dict(occupancy["kv"])} for name, groups in devices.items()},
        }

    def close(self, reason: Error) -> None:
        """Fail every unfinished sequence with `reason`, and release the devices."""
        for sequence in (*self._batches.running, *self._batches.waiting):
            if not sequence.finished:
                sequence.fail(reason)
        if self._speculator:
            self._speculator.close()
        for source in self._inputs:
            source.close()
        self.scheduler.close()

    def _new_batch_scheduler(self) -> BatchScheduler:
        on_a_cpu = any(device.placement.device.kind is DeviceKind.CPU for device in self.scheduler.devices)
        prefill_beside_decode = _CPU_PREFILL_BESIDE_DECODE if on_a_cpu else None
        return BatchScheduler(self.scheduler.limits, BlockManager(self.scheduler), prefill_beside_decode)

    def _forget_drafts(self) -> None:
        if self._speculator:
            self._speculator.keep_only(set(self._batches.running))

    def _run(self, batch: Batch) -> None:
        step, row_ends = build_step(batch, self._speculator.reads if self._speculator else ())
        try:
            for source in self._inputs:
                step = replace(step, inputs={**step.inputs, **source.inputs(batch, step)})
            outputs = self.scheduler.run(step)
        except Error as error:
            return self._isolate_failure(batch, error)

        past_lengths = [sequence.computed for sequence, _ in batch]
        with_finite_output = []
        start = 0
        for (sequence, count), end in zip(batch, row_ends, strict=True):
            past = sequence.computed
            sequence.computed += count
            sequence.report_progress()
            settled = sequence.settled(sequence.computed)
            if end > start and self._consume(sequence, outputs[sequence.output][start:end]):
                with_finite_output.append(sequence)
            if sequence.state:
                self._batches.blocks.advance(sequence, past, settled)
            start = end
        with_draft_kv = self._speculator.observe(batch, past_lengths, outputs) if self._speculator else {}
        for sequence in with_finite_output:
            self._batches.blocks.publish(sequence, with_draft_kv.get(sequence, sequence.computed))
            if sequence.finished:
                self._batches.remove(sequence)

    def _isolate_failure(self, batch: Batch, error: Error) -> None:
        """Run a failed step's sequences one by one, without drafts, so that only those at fault get the error."""
        first, _ = batch[0]
        if len(batch) == 1 and not first.draft:
            return self._fail(first, error)
        log.info("a step failed, so its sequences run one by one: %s", error)
        for sequence, count in batch:
            own_tokens = count - len(sequence.draft)
            sequence.draft = []
            self._run([(sequence, own_tokens)])

    def _consume(self, sequence: Sequence, rows: NDArray[Any]) -> bool:
        """Hand the sequence its output rows. If it cannot use them, fail it and return False."""
        try:
            sequence.consume(rows)
            return True
        except NonFiniteLogits:
            remedy = "download it again, or compare with the device numpy in case it overflows 16 bits"
            self._fail(sequence, ModelError(f"{self._model} produced NaN or infinite logits", remedy=remedy))
        except Error as error:
            self._fail(sequence, error)
        return False

    def _fail(self, sequence: Sequence, error: Error) -> None:
        with contextlib.suppress(Error):  # the request's own error is the one to report
            for group, blocks in self._batches.blocks.private_blocks(sequence).items():
                self.scheduler.zero(blocks, group=group)  # a NaN in them could reach their next owner
        self._batches.remove(sequence)
        sequence.fail(error)

    def _settle_context(self, wanted: int | None, room: int) -> int:
        """Choose the context size, given that KV has room for a sequence of `room` tokens."""
        given = self._kv_cache_bytes
        budget = f"the {'memory that is left' if given is None else format_bytes(given)} for KV can hold {room} tokens"
        if slot_bytes := self.scheduler.slot_bytes:
            budget += f" beside the {format_bytes((1 + SLOTS_PER_SEQUENCE) * slot_bytes)} that recurrent state needs"
        if room == 0:
            raise OutOfMemory(budget, remedy="raise kv_cache_bytes, free memory, or use a smaller model")
        if wanted is None:
            if room < self._trained_context:
                log.info("the context is smaller than the model's %d: %s", self._trained_context, budget)
            return min(room, self._trained_context, self.scheduler.default_context)
        if wanted > room:
            raise OptionError(f"ctx_size is {wanted}, but {budget}", remedy="lower ctx_size or raise kv_cache_bytes")
        if wanted > self._trained_context:
            log.warning("ctx_size is %d, but the model was trained for %d tokens", wanted, self._trained_context)
        return wanted
