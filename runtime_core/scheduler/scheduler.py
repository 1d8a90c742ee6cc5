"""Loads a graph on its devices and runs each step across them, so that the engine sees a single device.

This is a scheduler in ggml's sense: it chooses devices. vLLM's scheduler, which chooses the requests of each step, is
`engine.batch_scheduler` here.
"""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from runtime_core.backend import DeviceOptions, Limits
from runtime_core.backend.progress import loading, note_loaded
from runtime_core.errors import DeviceError, cause_of, format_bytes
from runtime_core.graph import CANDIDATES, ONWARD, Graph, Outputs, Step, ops
from runtime_core.graph.step import Ints
from runtime_core.options import checks
from runtime_core.scheduler.choice import Candidates
from runtime_core.scheduler.kv_capacity import MOST_TOKENS, KVCapacity
from runtime_core.scheduler.kv_groups import FULL, ByGroup, in_blocks, in_tokens, make_groups, step_fields, tables_in
from runtime_core.scheduler.opened import OpenedDevice, OpenedDevices
from runtime_core.scheduler.placement import USUAL_CONTEXT, plan_placement
from runtime_core.scheduler.placement_plan import PlacementPlan
from runtime_core.scheduler.runner import ModelRunner
from runtime_core.scheduler.validation import validate_step
from runtime_core.tracing.timeline import Timeline

log = logging.getLogger(__name__)


class _Failure(NamedTuple):
    device: str
    error: DeviceError


class Scheduler:
    """Has a `ModelRunner` for each part of the graph. One thread makes every call, from construction to `close`.

    Its KV block is a whole number of each runner's blocks. Where a method takes `blocks`, one number stands for
    every KV group. An `extended` graph is loaded in place of `graph` if that costs no speed.
    """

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
        experts: Candidates | None = None,
        extended: Graph | None = None,
    ) -> None:
        self.timeline = timeline or Timeline()
        self.runners: list[ModelRunner] = []
        self._opened = OpenedDevices(replace(options, model_bytes=graph.nbytes), self.timeline, lent)
        self._planned_context = context
        experts = experts or []
        try:
            self.graph = graph = extended if extended and self._has_kernels(extended, graph, candidates) else graph
            place = partial(plan_placement, graph, open_device=self._opened.open, limits=limits, context=context)
            while failure := self._load(graph, place(candidates, experts=experts), options, limits):
                candidates, experts = _without(failure, candidates), _without(failure, experts)
                log.warning("%s, so the next device takes its place", cause_of(failure.error))
                self._unload()
        except BaseException:
            self.close()
            raise

        programs = [runner.program for runner in self.runners]
        self.limits = Limits(
            tokens=min(program.limits.tokens for program in programs),
            sequences=min(program.limits.sequences for program in programs),
            tentative=limits.tentative,
        )
        self.default_context = min(program.default_context or MOST_TOKENS for program in programs)
        self.candidates = programs[-1].candidates
        self.slot_bytes = sum(sum(program.slot_bytes.values()) for program in programs)
        self._set_block_size(math.lcm(*(program.block_size for program in programs)))
        self._draft: Scheduler | None = None
        self._block_sharing_draft: Scheduler | None = None
        self.steps = 0
        self.context = 0
        self.blocks = self.max_blocks = self._by_group(0)
        table_sizes = [node.table.rows for node in graph.find(ops.Embed)]
        self._vocab_size = min([*table_sizes, *(node.vocab_size for node in graph.find(ops.Opaque))], default=1)

    def attach_draft(self, draft: "Scheduler", *, shares_blocks: bool) -> None:
        """Count a draft's memory with the model's. If it `shares_blocks`, its KV follows the model's full tables."""
        self._draft = draft
        if shares_blocks:
            self._block_sharing_draft = draft
            self._set_block_size(math.lcm(self.block_size, draft.block_size))
            draft._set_block_size(self.block_size)

    def kv_capacity(
        self, kv_cache_bytes: int | None = None, pool: str | None = None, max_tokens: ByGroup | None = None
    ) -> KVCapacity:
        return KVCapacity(
            self.runners,
            self.limits,
            self.kv_groups,
            nbytes=kv_cache_bytes,
            pool=pool,
            max_tokens=max_tokens,
            draft_runners=self._draft.runners if self._draft else (),
            draft_groups=self._draft.kv_groups if self._draft else None,
            draft_shares_blocks=self._block_sharing_draft is not None,
            resident=self._resident,
            planned_context=self._planned_context,
        )

    def reset(self, *, context: int, max_blocks: int | ByGroup, pool: str | None = None) -> None:
        """Free all KV, set its new bounds, and switch every device to the pool strategy `pool` if that is given."""
        self.context = context
        self.blocks = self._by_group(0)
        self.max_blocks = self._by_group(max_blocks)
        for runner in self.runners:
            with runner.device.as_error("free KV"):
                runner.kv.reset(context=context, max_blocks=self._in_blocks_of(runner, self.max_blocks))
        if self._block_sharing_draft:
            self._block_sharing_draft.reset(context=context, max_blocks=self.max_blocks[FULL])
        if pool is not None:
            for device in self._all_devices():
                device.pool.switch(pool)

    def grow(self, blocks: int | ByGroup) -> None:
        """Give the named groups at least that many blocks, on every device."""
        wanted = self._by_group(blocks)
        totals = {name: max(count, wanted[name]) for name, count in self.blocks.items()}
        for runner in self.runners:
            runner.grow(self._in_blocks_of(runner, totals))
        if self._block_sharing_draft:
            self._block_sharing_draft.grow(totals[FULL])
        self.blocks = totals

    def zero(self, blocks: Iterable[int], *, group: str = FULL) -> None:
        """Clear these blocks of a group, on every device."""
        for block in blocks:
            for runner in self.runners:
                ratio = self._ratio(runner)
                with runner.device.as_error("clear KV"):
                    runner.kv.zero(group, range(block * ratio, (block + 1) * ratio))

    def run(self, step: Step) -> Outputs:
        validate_step(
            step,
            self.limits,
            vocab_size=self._vocab_size,
            context=self.context,
            blocks=self.blocks,
            block_size=self.block_size,
        )
        runs_as_it_is = len(self.runners) == 1 and self._ratio(self.runners[0]) == 1
        outputs = self.runners[0].run(step) if runs_as_it_is else self._run_parts(step)
        self.steps += 1
        return outputs

    def warm_up(self) -> None:
        for runner in (*self.runners, *(self._draft.runners if self._draft else ())):
            with runner.device.as_error("warm up"):
                runner.program.warm_up()

    def stats(self) -> dict[str, dict[str, dict[str, int]]]:
        devices = self._all_devices()
        return {device.name: {"graph_cache": device.cache.stats(), "pool": device.pool.stats()} for device in devices}

    def close(self) -> None:
        self._unload()
        self.timeline.close()

    def _has_kernels(self, extended: Graph, graph: Graph, candidates: Candidates) -> bool:
        """Whether the preferred devices natively run every node that `extended` adds or changes."""
        kinds = {node.name: type(node) for node in graph.nodes}
        new = [node for node in extended.nodes if kinds.get(node.name) is not type(node)]
        for placements in (placements for layers, placements in candidates if layers):
            for placement in placements:
                with contextlib.suppress(DeviceError):  # placement reports a device that fails to open
                    if not all(map(self._opened.open(placement).supports, new)):
                        return False
                    break
        return True

    def _load(self, graph: Graph, plan: PlacementPlan, options: DeviceOptions, limits: Limits) -> _Failure | None:
        """Load every part, or stop at the first device that fails."""
        self.name = str(plan)
        self._resident = plan.resident
        self.devices = list(dict.fromkeys(device for device, _ in plan.parts))
        self._opened.close(but=self.devices)
        checks.known(f"{self.name} option", options.given, options.offered)
        plan.check_kv_type(options.kv_type)
        for device, parts in Counter(device for device, _ in plan.parts).items():
            device.cache.make_room_for(parts)
        if shortfall := plan.shortfall:
            size = format_bytes(shortfall)
            log.warning("memory lacks room for %s of the experts, so steps will read them from disk, slowly", size)
        with loading(graph.weights):
            for device, stages in plan.parts:
                try:
                    self.runners.append(ModelRunner(graph.part(stages), device, limits))
                except DeviceError as error:
                    return _Failure(device.name, error)
            for weight in [] if shortfall else plan.mapped:  # in order, which is far faster than a page at a time later
                weight.touch_pages()
                note_loaded(weight)
        return None

    def _unload(self) -> None:
        while self.runners:
            self.runners.pop().close()
        self._opened.close()

    def _set_block_size(self, block_size: int) -> None:
        self.block_size = block_size
        windows = [max(runner.graph.windows.values()) for runner in self.runners if runner.program.windowed]
        self.kv_groups = make_groups(
            block_size=block_size,
            window=max(windows, default=0),
            step_tokens=self.limits.tokens,
            blocks_per_slot=self._blocks_per_slot(),
            sequences=self.limits.sequences,
        )

    def _blocks_per_slot(self) -> int:
        """How many blocks of KV take the memory of one slot of recurrent state, or 0 if there is no such state."""
        block = sum(self._ratio(runner) * sum(runner.program.block_bytes.values()) for runner in self.runners)
        return -(-self.slot_bytes // (block or self.slot_bytes or 1))

    def _run_parts(self, step: Step) -> Outputs:
        """Run the parts one after another, handing each the rows that the one before gave."""
        outputs: Outputs = {}
        onward = dict(step.inputs)
        for runner in self.runners:
            inputs = {node.name: onward[node.name] for node in runner.inputs}
            for node in runner.inputs:
                if inputs[node.name].shape != (len(step.rows if node.selected else step.tokens), node.width):
                    raise DeviceError(
                        f"the device before {runner.device.name} gave rows of a wrong shape", remedy="try another"
                    )
            offered = [*runner.graph.outputs, CANDIDATES] if runner.program.candidates else runner.graph.outputs
            crossing = [name for name in offered if name.startswith(ONWARD)]
            wanted = (*(name for name in step.outputs if name in offered), *crossing)
            tables = {group: _subdivide(each, self._ratio(runner)) for group, each in tables_in(step).items()}
            outputs |= runner.run(replace(step, inputs=inputs, outputs=wanted, **step_fields(tables)))
            onward |= {name: np.array(outputs.pop(name), np.float32, order="C") for name in crossing}
        return outputs

    def _all_devices(self) -> Iterable[OpenedDevice]:
        return dict.fromkeys([*self.devices, *(self._draft.devices if self._draft else ())])

    def _ratio(self, runner: ModelRunner) -> int:
        """How many of the runner's blocks make one of the scheduler's."""
        return self.block_size // runner.program.block_size

    def _in_blocks_of(self, runner: ModelRunner, blocks: ByGroup) -> ByGroup:
        return in_blocks(in_tokens(blocks, self.block_size), runner.program.block_size)

    def _by_group(self, blocks: int | ByGroup) -> ByGroup:
        return {name: blocks.get(name, 0) if isinstance(blocks, Mapping) else blocks for name in self.kv_groups}


def _without(failure: _Failure, candidates: Candidates) -> Candidates:
    """The candidates other than the device that failed to load. Raises its error if some layer has no other."""
    others = [(layers, [p for p in run if str(p) != failure.device]) for layers, run in candidates if layers]
    if not all(run for _, run in others):
        raise failure.error
    return others


def _subdivide(tables: Ints, ratio: int) -> Ints:
    """The same tables in blocks that are `ratio` times smaller. Padding stays block 0."""
    blocks = tables[:, :, None]
    return np.where(blocks, blocks * ratio + np.arange(ratio, dtype=np.int32), 0).reshape(len(tables), -1)
