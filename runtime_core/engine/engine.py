"""The loop of all requests: pick a batch, run it, hand each sequence its rows."""

import contextlib
import logging
import time
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.backend import DeviceKind
from runtime_core.engine.batcher import Batch, Batcher
from runtime_core.engine.blocks import Blocks, lay_out_kv
from runtime_core.engine.drafts import Drafter, Speculator
from runtime_core.engine.sequence import NonFiniteLogits, Sequence
from runtime_core.engine.steps import build_step
from runtime_core.errors import Error, ModelError, OptionError, OutOfMemory, format_bytes
from runtime_core.graph import Outputs
from runtime_core.scheduler import Scheduler

log = logging.getLogger(__name__)

_SHARED_ON_A_CPU = 128  # prompt tokens in a step: enough to keep its arithmetic busy, where a GPU wants many more


class Engine:
    """Only the worker's thread calls it."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        model: str,
        drafter: Drafter | None,
        trained_context: int,
        kv_cache_bytes: int | None,
        prefix_cache_tokens: int | None,
    ) -> None:
        self.scheduler, self._model, self._trained_context = scheduler, model, trained_context
        self._kv_cache_bytes, self._prefix_cache_tokens = kv_cache_bytes, prefix_cache_tokens
        self._batcher = self._empty_batcher()
        self._drafter, self._speculator = drafter, drafter and Speculator(drafter)

    @property
    def busy(self) -> bool:
        return bool(self._batcher.running or self._batcher.waiting)

    def add(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            sequence.fit(self.scheduler.context)
            if not sequence.finished:
                self._batcher.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if not sequence.finished:
            sequence.cancel()
            self._batcher.remove(sequence)
            self._forget_drafts()

    def step(self) -> None:
        batch = self._batcher.next_batch()
        if batch and self._speculator:
            batch = self._speculator.extend(batch, self._batcher.blocks, self.scheduler.limits.tokens)
            started = time.perf_counter()
            self._run(batch)
            self._speculator.learn(time.perf_counter() - started)
        elif batch:
            self._run(batch)
        self._forget_drafts()

    def reset(self, context: int | None, pool: str | None = None) -> int:
        """Drop all KV, which live requests compute again. Returns the context: by default, the most that fits."""
        scheduler = self.scheduler
        room = scheduler.room(self._kv_cache_bytes, pool)
        context = self._settle_context(context, room=room.longest_context(alone=context is not None))
        while self._batcher.running:
            self._batcher.preempt_newest()
        live, self._batcher = self._batcher.waiting, self._empty_batcher()
        try:
            self._forget_drafts()
            if self._drafter:  # first, since the two may share a pool
                self._drafter.reset(context, room.guests_tokens(room.most_blocks(context)))
            self._batcher.blocks = lay_out_kv(scheduler, room, context, self._prefix_cache_tokens, pool)
            self._batcher.blocks.lookahead = self._drafter.lookahead if self._drafter else 0
        finally:
            self.add(*live)
        return context

    def stats(self) -> dict[str, Any]:
        scheduler, blocks = self.scheduler, self._batcher.blocks
        kv = blocks.full.stats() | {"block_size": scheduler.block_size}
        kv |= {f"window_{name}": count for name, count in blocks.windowed.stats().items()}
        devices = scheduler.stats()
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for groups in devices.values():
            for name, counters in groups.items():
                totals[name].update(counters)
        return {
            **{name: dict(counters) for name, counters in totals.items()},
            "kv": kv,
            "requests": {"running": len(self._batcher.running), "waiting": len(self._batcher.waiting)},
            "steps": {"count": scheduler.steps, "backend_seconds": sum(p.backend_seconds for p in scheduler.parts)},
            **({"draft": self._speculator.stats()} if self._speculator else {}),
            "devices": {name: {**groups, "kv": dict(kv)} for name, groups in devices.items()},
        }

    def close(self, reason: Error) -> None:
        for sequence in (*self._batcher.running, *self._batcher.waiting):
            if not sequence.finished:
                sequence.fail(reason)
        if self._drafter:
            self._drafter.close()
        self.scheduler.close()

    def _empty_batcher(self) -> Batcher:
        on_a_cpu = any(part.device.placement.device.kind is DeviceKind.CPU for part in self.scheduler.parts)
        return Batcher(self.scheduler.limits, Blocks(self.scheduler), _SHARED_ON_A_CPU if on_a_cpu else None)

    def _forget_drafts(self) -> None:
        if self._speculator:
            self._speculator.keep_only(set(self._batcher.running))

    def _run(self, batch: Batch) -> None:
        step, row_ends = build_step(batch, self._drafter.reads if self._drafter else ())
        try:
            outputs = self.scheduler.run(step)
        except Error as error:
            if len(batch) == 1 and not batch[0][0].draft:
                return self._fail(batch[0][0], error)
            log.info("a step failed, so its sequences run one by one: %s", error)
            for sequence, count in batch:  # nothing was committed
                drafted, sequence.draft = len(sequence.draft), []
                self._run([(sequence, count - drafted)])
            return

        pasts, start, sound = [sequence.computed for sequence, _ in batch], 0, []
        for (sequence, count), end in zip(batch, row_ends, strict=True):
            sequence.computed += count
            if end > start and self._consume(sequence, outputs[sequence.output][start:end]):
                sound.append(sequence)
            start = end
        whole = self._show_drafter(batch, pasts, outputs)
        for sequence in sound:
            self._batcher.blocks.publish(sequence, whole.get(sequence, sequence.computed))
            if sequence.finished:
                self._batcher.remove(sequence)

    def _consume(self, sequence: Sequence, rows: NDArray[Any]) -> bool:
        try:
            sequence.consume(rows)
            return True
        except NonFiniteLogits:
            remedy = "download it again, or compare with the device numpy in case it overflows 16 bits"
            self._fail(sequence, ModelError(f"{self._model} produced NaN or infinite logits", remedy=remedy))
        except Error as error:
            self._fail(sequence, error)
        return False

    def _show_drafter(self, batch: Batch, pasts: list[int], outputs: Outputs) -> dict[Sequence, int]:
        """The states of the tokens that were kept. Returns for how many tokens of each the draft has KV too."""
        if not (self._drafter and self._drafter.reads):
            return {}
        states, start, whole = np.stack([outputs[name] for name in self._drafter.reads]), 0, {}
        for (sequence, count), past in zip(batch, pasts, strict=True):
            if sequence.blocks:  # or it has failed
                whole[sequence] = self._drafter.observe(sequence, states[:, start : start + sequence.computed - past])
            start += count
        return whole

    def _fail(self, sequence: Sequence, error: Error) -> None:
        with contextlib.suppress(Error):  # the request's own error is the one to report
            for windowed in (False, True):  # a NaN there could reach their next owner
                self.scheduler.zero(self._batcher.blocks.private(sequence, windowed=windowed), windowed=windowed)
        self._batcher.remove(sequence)
        sequence.fail(error)

    def _settle_context(self, wanted: int | None, room: int) -> int:
        given = self._kv_cache_bytes
        budget = f"the {'memory that is left' if given is None else format_bytes(given)} for KV can hold {room} tokens"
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
