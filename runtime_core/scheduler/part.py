"""Some stages of a graph on one device, run through the hooks alone: key, cache, reuse check, run."""

import itertools
import logging
import time
from collections.abc import Hashable

from runtime_core.backend import Executable, Limits, Program, Verdict
from runtime_core.errors import DeviceError, format_bytes
from runtime_core.graph import Graph, Outputs, Step, ops
from runtime_core.log import TRACE
from runtime_core.scheduler.kv_store import Counts, KVStore
from runtime_core.scheduler.opened import OpenedDevice

log = logging.getLogger(__name__)

_serials = itertools.count(1)


class Part:
    def __init__(self, graph: Graph, device: OpenedDevice, limits: Limits) -> None:
        self.graph, self.device, self.inputs = graph, device, graph.find(ops.Input)
        self.backend_seconds = 0.0
        self._serial, self._warned = next(_serials), False
        if refusal := device.refusal(self.inputs):
            raise DeviceError(
                f"{refusal}, so it cannot take over from another device", remedy="put it first, or use it alone"
            )
        self._announce_widening()
        started = time.perf_counter()
        with device.as_error("load the model"):
            self.program: Program = device.hooks.load_graph(graph=graph, limits=limits)
            self.kv = KVStore(device, self.program)
        device.timeline.note(logging.INFO, device.name, "load", format_bytes(self.program.nbytes), since=started)

    def run(self, step: Step) -> Outputs:
        try:
            return self._run(step)
        except Exception as error:
            return self.device.recover(error, "run a step", lambda: self._run(step))

    def grow(self, blocks: Counts) -> None:
        try:
            self.kv.grow(blocks)
        except Exception as error:
            self.device.recover(error, "grow KV", lambda: self.kv.grow(blocks))

    def close(self) -> None:
        """Executables go before the buffers and weights that they use."""
        for close in (self.device.cache.clear, lambda: self.kv.reset(context=0, most=Counts(0, 0)), self.program.close):
            with self.device.closing():
                close()

    def _announce_widening(self) -> None:
        nodes = [node for node in self.graph.find(ops.Linear) if node.weight.type.is_codebook]
        needed = {node.weight: self.device.memory_needed([node]) for node in nodes}
        if grown := [weight for weight, nbytes in needed.items() if nbytes > 1.1 * weight.nbytes]:
            log.warning(
                "%s has no kernel for %s, so those weights are widened, and take up to %s in place of %s",
                *(self.device.name, ", ".join(sorted({weight.type.name for weight in grown}))),
                *(format_bytes(sum(map(needed.__getitem__, grown))), format_bytes(sum(w.nbytes for w in grown))),
            )

    def _run(self, step: Step) -> Outputs:
        key = (self._serial, self.device.hooks.graph_key(program=self.program, step=step))
        executable, reason = self._reusable(key, step)
        if executable is None:
            started = time.perf_counter()
            executable = self.device.hooks.compile_graph(program=self.program, step=step, state=self.kv.state)
            if executable.cacheable:
                self.device.timeline.note(logging.INFO, self.device.name, "compile", reason, since=started, key=key)
            if not self.device.cache.put(key, executable):
                return self._run_once(executable, step)
        return self._timed(executable, step)

    def _reusable(self, key: Hashable, step: Step) -> tuple[Executable | None, str]:
        """The cached executable, ready to run; or None, and why."""
        device, state = self.device, self.kv.state
        executable = device.cache.get(key)
        if executable is None:
            return None, "nothing is cached for it"
        reuse = device.hooks.check_reuse(executable=executable, step=step, state=state)
        if reuse.verdict is Verdict.REBUILD:
            device.cache.discard(key)
            return None, reuse.reason
        if reuse.verdict is Verdict.REBIND:
            started = time.perf_counter()
            device.cache.rebind(key, state)
            device.timeline.note(logging.DEBUG, device.name, "rebind", reuse.reason, since=started, key=key)
        return executable, ""

    def _run_once(self, executable: Executable, step: Step) -> Outputs:
        if executable.cacheable and not self._warned:
            self._warned = True
            log.warning(
                "an executable of %s does not fit the graph cache of %s, so it is compiled for every step; "
                "free memory, or raise the backend option graph_cache_bytes",
                *(format_bytes(executable.nbytes), self.device.name),
            )
        try:
            return {name: values.copy() for name, values in self._timed(executable, step).items()}
        finally:
            executable.close()

    def _timed(self, executable: Executable, step: Step) -> Outputs:
        started = time.perf_counter()
        outputs = executable.run(step)
        self.backend_seconds += time.perf_counter() - started
        if self.device.timeline.wants(TRACE):
            shape = f"{len(step.tokens)} tokens of {len(step.past_lengths)} sequences"
            self.device.timeline.note(TRACE, self.device.name, "step", shape, since=started)
        return outputs
