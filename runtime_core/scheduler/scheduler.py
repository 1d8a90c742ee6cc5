"""Runs a graph across the parts that it was cut into, and shows them to the engine as one device."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from runtime_core import checks
from runtime_core.backend import DeviceOptions, Limits
from runtime_core.errors import DeviceError
from runtime_core.graph import ONWARD, Graph, Outputs, Step, ops
from runtime_core.graph.step import Ints
from runtime_core.scheduler.choice import Candidates
from runtime_core.scheduler.kv_room import MOST_TOKENS, KVRoom
from runtime_core.scheduler.kv_store import Counts
from runtime_core.scheduler.opened import OpenedDevice, OpenedDevices
from runtime_core.scheduler.part import Part
from runtime_core.scheduler.placement import USUAL_CONTEXT, Plan
from runtime_core.scheduler.validation import validate_step
from runtime_core.timeline import Timeline

log = logging.getLogger(__name__)


class Scheduler:
    """One thread makes every call, from construction to `close`. Its KV block is a whole number of every part's."""

    def __init__(
        self,
        graph: Graph,
        candidates: Candidates,
        options: DeviceOptions,
        limits: Limits,
        *,
        context: int = USUAL_CONTEXT,
        timeline: Timeline | None = None,
        lent: Iterable[OpenedDevice] = (),
    ) -> None:
        self.timeline = timeline or Timeline()
        self.parts: list[Part] = []
        self._opened = OpenedDevices(options, self.timeline, lent)
        try:
            while others := self._load(graph, candidates, options, limits, context):
                candidates = others
        except BaseException:
            self.close()
            raise

        programs = [part.program for part in self.parts]
        self.limits = Limits(
            tokens=min(program.limits.tokens for program in programs),
            sequences=min(program.limits.sequences for program in programs),
        )
        self.block_size = math.lcm(*(program.block_size for program in programs))
        self.default_context = min(program.default_context or MOST_TOKENS for program in programs)
        # How far back the windowed buffers are read; 0 if no program keeps any.
        self.window = max((max(p.graph.windows.values()) for p in self.parts if p.program.windowed), default=0)
        self._guest: Scheduler | None = None
        self._sharer: Scheduler | None = None
        self.steps = self.context = 0
        self.blocks = self.max_blocks = Counts(0, 0)
        tables = [node.table.rows for node in graph.find(ops.Embed)]
        self._vocab_size = min([*tables, *(node.vocab_size for node in graph.find(ops.Opaque))])

    @property
    def window_span(self) -> int:
        """The windowed blocks that a sequence needs. A step and the window before it may start and end in a block."""
        return (self.window + self.limits.tokens) // self.block_size + 2 if self.window else 0

    def host(self, guest: "Scheduler", *, shares_blocks: bool) -> None:
        """Count a draft's memory with ours. If it shares blocks, all its KV follows our full tables."""
        self._guest = guest
        if shares_blocks:
            self._sharer = guest
            self.block_size = guest.block_size = math.lcm(self.block_size, guest.block_size)

    def room(self, kv_cache_bytes: int | None = None, pool: str | None = None, tokens: Counts | None = None) -> KVRoom:
        return KVRoom(
            self.parts,
            self.limits,
            block_size=self.block_size,
            window_span=self.window_span,
            nbytes=kv_cache_bytes,
            pool=pool,
            tokens=tokens,
            guests=self._guest.parts if self._guest else (),
            shared=self._sharer is not None,
        )

    def reset(self, *, context: int, max_blocks: int | Counts, pool: str | None = None) -> None:
        """Drop all KV. Here and in `grow`, one number stands for both groups."""
        self.context, self.blocks, self.max_blocks = context, Counts(0, 0), self._counts(max_blocks)
        for part in self.parts:
            with part.device.as_error("free KV"):
                part.kv.reset(context=context, most=self.max_blocks.times(self._ratio(part)))
        if self._sharer:
            self._sharer.reset(context=context, max_blocks=self.max_blocks.full)
        if pool is not None:
            for device in self._all_devices():
                device.pool.switch(pool)

    def grow(self, blocks: int | Counts) -> None:
        counts = Counts(*map(max, self._counts(blocks), self.blocks))
        for part in self.parts:
            part.grow(counts.times(self._ratio(part)))
        if self._sharer:
            self._sharer.grow(counts.full)
        self.blocks = counts

    def zero(self, blocks: Iterable[int], *, windowed: bool = False) -> None:
        for block in blocks:
            for part in self.parts:
                with part.device.as_error("clear KV"):
                    own = range(block * self._ratio(part), (block + 1) * self._ratio(part))
                    part.kv.zero(own, windowed=windowed)

    def run(self, step: Step) -> Outputs:
        validate_step(
            step,
            self.limits,
            vocab_size=self._vocab_size,
            context=self.context,
            blocks=self.blocks,
            block_size=self.block_size,
        )
        alone = len(self.parts) == self._ratio(self.parts[0]) == 1
        outputs = self.parts[0].run(step) if alone else self._run_parts(step)
        self.steps += 1
        return outputs

    def stats(self) -> dict[str, dict[str, dict[str, int]]]:
        devices = self._all_devices()
        return {device.name: {"graph_cache": device.cache.stats(), "pool": device.pool.stats()} for device in devices}

    def close(self) -> None:
        self._unload()
        self.timeline.close()

    def _load(
        self, graph: Graph, candidates: Candidates, options: DeviceOptions, limits: Limits, context: int
    ) -> Candidates | None:
        """If a device that was not named fails to load its part, returns the candidates without it."""
        plan = Plan(graph, candidates, self._opened.open, limits=limits, context=context)
        self.name, self.devices = str(plan), list(dict.fromkeys(device for device, _ in plan.parts))
        self._opened.close(but=self.devices)
        checks.known(f"{self.name} option", options.given, options.offered)
        for device, stages in plan.parts:
            try:
                self.parts.append(Part(graph.part(stages), device, limits))
            except DeviceError as error:
                others = [(layers, [p for p in run if str(p) != device.name]) for layers, run in candidates if layers]
                if not all(run for _, run in others):
                    raise
                log.warning("%s, so the next device takes its place", error.cause)
                self._unload()
                return others
        return None

    def _unload(self) -> None:
        while self.parts:
            self.parts.pop().close()
        self._opened.close()

    def _run_parts(self, step: Step) -> Outputs:
        outputs: Outputs = dict(step.inputs)
        for part in self.parts:
            inputs = {}
            for node in part.inputs:
                inputs[node.name] = np.array(outputs.pop(node.name), np.float32, order="C")
                if inputs[node.name].shape != (len(step.rows if node.selected else step.tokens), node.width):
                    raise DeviceError(
                        f"the device before {part.device.name} gave rows of a wrong shape", remedy="try another"
                    )
            wanted = tuple(name for name in (*step.outputs, ONWARD) if name in part.graph.outputs)
            tables = _subdivide(step.block_tables, self._ratio(part))
            windows = None if step.window_tables is None else _subdivide(step.window_tables, self._ratio(part))
            outputs |= part.run(
                replace(step, inputs=inputs, outputs=wanted, block_tables=tables, window_tables=windows)
            )
        return outputs

    def _all_devices(self) -> Iterable[OpenedDevice]:
        return dict.fromkeys([*self.devices, *(self._guest.devices if self._guest else ())])

    def _ratio(self, part: Part) -> int:
        return self.block_size // part.program.block_size

    def _counts(self, blocks: int | Counts) -> Counts:
        return blocks if isinstance(blocks, Counts) else Counts(blocks, blocks if self.window else 0)


def _subdivide(tables: Ints, ratio: int) -> Ints:
    """The same tables in blocks that are `ratio` times smaller. Padding stays block 0."""
    blocks = tables[:, :, None]
    return np.where(blocks, blocks * ratio + np.arange(ratio, dtype=np.int32), 0).reshape(len(tables), -1)
