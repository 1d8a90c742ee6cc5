"""Runs a graph across the parts that it was cut into, and shows them to the engine as one device."""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from runtime_core import checks
from runtime_core.backend import DeviceOptions, Limits
from runtime_core.errors import DeviceError, cause_of
from runtime_core.graph import ONWARD, Graph, Outputs, Step, ops
from runtime_core.graph.step import Ints
from runtime_core.scheduler.budget import Budget, scratch_bytes
from runtime_core.scheduler.choice import Candidates
from runtime_core.scheduler.opened import OpenedDevices
from runtime_core.scheduler.part import Part
from runtime_core.scheduler.placement import USUAL_CONTEXT, Plan
from runtime_core.scheduler.validation import validate_step
from runtime_core.timeline import Timeline

log = logging.getLogger(__name__)

_MOST_TOKENS = 2**31 - 1  # a slot's index is an int32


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
    ) -> None:
        self.timeline = timeline or Timeline()
        self.parts: list[Part] = []
        self._opened = OpenedDevices(options, self.timeline)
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
        self.default_context = min(program.default_context or _MOST_TOKENS for program in programs)
        self.steps = self.context = self.blocks = self.max_blocks = 0
        self._vocab_size = min(node.table.rows for node in graph.find(ops.Embed))

    def most_blocks(self, kv_cache_bytes: int | None = None, pool: str | None = None) -> int:
        """How many blocks fit: in that many bytes over all devices, even while growing, or else in the budget."""

        def footprint(blocks: int) -> int:
            return sum(p.device.pool.footprint(p.kv.sizes(blocks * self._ratio(p)), pool) for p in self.parts)

        footprint(0)  # refuses an unknown pool
        most = _MOST_TOKENS // self.block_size
        for part in self.parts:
            if largest := part.device.placement.device.largest_allocation:
                most = min([most, *(largest // nbytes for nbytes in part.kv.sizes(self._ratio(part)))])
        if kv_cache_bytes is None:
            return min(most, self._budget().kv_tokens() // self.block_size)
        return bisect_right(range(1, most + 1), kv_cache_bytes, key=footprint)

    def reset(self, *, context: int, max_blocks: int, pool: str | None = None) -> None:
        """Drop all KV."""
        self.context, self.blocks, self.max_blocks = context, 0, max_blocks
        for part in self.parts:
            with part.device.as_error("free KV"):
                part.kv.reset(context=context, max_blocks=max_blocks * self._ratio(part))
        if pool is not None:
            for device in self.devices:
                device.pool.switch(pool)

    def grow(self, blocks: int) -> None:
        for part in self.parts:
            part.grow(blocks * self._ratio(part))
        self.blocks = blocks

    def zero(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            for part in self.parts:
                with part.device.as_error("clear KV"):
                    part.kv.zero(range(block * self._ratio(part), (block + 1) * self._ratio(part)))

    def run(self, step: Step) -> Outputs:
        validate_step(
            step,
            self.limits,
            vocab_size=self._vocab_size,
            context=self.context,
            blocks=self.blocks,
            block_size=self.block_size,
        )
        outputs = self.parts[0].run(step) if len(self.parts) == 1 else self._run_parts(step)
        self.steps += 1
        return outputs

    def stats(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            device.name: {"graph_cache": device.cache.stats(), "pool": device.pool.stats()} for device in self.devices
        }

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
                log.warning("%s, so the next device takes its place", cause_of(error))
                self._unload()
                return others
        return None

    def _unload(self) -> None:
        while self.parts:
            self.parts.pop().close()
        self._opened.close()

    def _run_parts(self, step: Step) -> Outputs:
        outputs: Outputs = {}
        for part in self.parts:
            inputs = {}
            for node in part.inputs:
                inputs[node.name] = np.array(outputs.pop(node.name), np.float32, order="C")
                if inputs[node.name].shape != (len(step.rows if node.selected else step.tokens), node.width):
                    raise DeviceError(f"the device before {part.device.name} gave rows of a wrong shape; try another")
            wanted = tuple(name for name in (*step.outputs, ONWARD) if name in part.graph.outputs)
            tables = _subdivide(step.block_tables, self._ratio(part))
            outputs |= part.run(replace(step, inputs=inputs, outputs=wanted, block_tables=tables))
        return outputs

    def _ratio(self, part: Part) -> int:
        return self.block_size // part.program.block_size

    def _budget(self) -> Budget:
        budget = Budget()
        for device in self.devices:
            budget.charge(device.placement, device.cache_bytes)
        for part in self.parts:
            fixed = part.program.nbytes + scratch_bytes(part.graph, self.limits)
            budget.charge(part.device.placement, fixed, per_token=-(-sum(part.kv.sizes(1)) // part.program.block_size))
        return budget


def _subdivide(tables: Ints, ratio: int) -> Ints:
    """The same tables in blocks that are `ratio` times smaller. Padding stays block 0."""
    blocks = tables[:, :, None]
    return np.where(blocks, blocks * ratio + np.arange(ratio, dtype=np.int32), 0).reshape(len(tables), -1)
