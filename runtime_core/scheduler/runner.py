"""Runs one part of a graph on one device, through the hooks alone: key, cache, reuse check, run."""

import itertools
import logging
import time
from collections.abc import Hashable
from dataclasses import replace

from runtime_core.backend import Executable, Limits, Program, Verdict
from runtime_core.backend.program import check_members
from runtime_core.errors import DeviceError, format_bytes
from runtime_core.graph import Graph, Outputs, Step, ops
from runtime_core.scheduler.kv_groups import ByGroup
from runtime_core.scheduler.kv_store import KVStore
from runtime_core.scheduler.opened import OpenedDevice
from runtime_core.tracing import TRACE

log = logging.getLogger(__name__)

_serials = itertools.count(1)


class ModelRunner:
    """Owns the program and the KV buffers of a whole graph, or of one part of a split.

    `graph` is what the device was given, in which each node that it lacks is replaced by its decomposition.
    """

    def __init__(self, graph: Graph, device: OpenedDevice, limits: Limits) -> None:
        self.device = device
        self.backend_seconds = 0.0
        self._serial = next(_serials)
        self._warned = False
        self.inputs = [x for x in graph.find(ops.Input) if not (x.from_positions or x.from_tokens)]  # from the caller
        if refusal := device.refusal(self.inputs):
            raise DeviceError(
                f"{refusal}, so it cannot take over from another device", remedy="put it first, or use it alone"
            )
        self.graph = device.graph_to_run(graph)
        self._host_inputs = [(x, f) for x in self.graph.find(ops.Input) if (f := x.from_positions or x.from_tokens)]
        self._warn_of_widened_weights()
        started = time.perf_counter()
        with device.as_error("load the model"):
            self.program: Program = device.hooks.load_graph(graph=self.graph, limits=limits)
            try:
                check_members(self.program, Program, device.name)
            except DeviceError:
                with device.closing():
                    self.program.close()
                raise
            self.kv = KVStore(device, self.program)
        device.timeline.note(logging.INFO, device.name, "load", format_bytes(self.program.nbytes), since=started)

    def run(self, step: Step) -> Outputs:
        if self._host_inputs:
            step = self._with_host_inputs(step)
        try:
            return self._run(step)
        except Exception as error:
            return self.device.recover(error, "run a step", lambda: self._run(step))

    def grow(self, blocks: ByGroup) -> None:
        try:
            self.kv.grow(blocks)
        except Exception as error:
            self.device.recover(error, "grow KV", lambda: self.kv.grow(blocks))

    def close(self) -> None:
        """Close the executables first, and then the buffers and weights that they use."""
        for close in (self.device.cache.clear, lambda: self.kv.reset(context=0, max_blocks={}), self.program.close):
            with self.device.closing():
                close()

    def _with_host_inputs(self, step: Step) -> Step:
        inputs = dict(step.inputs)
        for node, compute in self._host_inputs:
            known = step.tokens if node.from_tokens else step.positions
            inputs[node.name] = compute(known[step.rows] if node.selected else known)
        return replace(step, inputs=inputs)

    def _warn_of_widened_weights(self) -> None:
        products = [node for node in self.graph.nodes if isinstance(node, ops.Linear | ops.BaseExperts)]
        nodes = [node for node in products if any(weight.type.is_codebook for weight in node.weights)]
        needed = {node.weights: self.device.memory_needed([node]) for node in nodes}
        grown = {weights: size for weights, size in needed.items() if size > 1.1 * sum(w.nbytes for w in weights)}
        if stored := [weight for weights in grown for weight in weights]:
            log.warning(
                "%s has no kernel for %s, so those weights are widened, and take up to %s in place of %s",
                self.device.name,
                ", ".join(sorted({weight.type.name for weight in stored if weight.type.is_codebook})),
                format_bytes(sum(grown.values())),
                format_bytes(sum(weight.nbytes for weight in stored)),
            )

    def _run(self, step: Step) -> Outputs:
        key = (self._serial, self.device.hooks.graph_key(program=self.program, step=step))
        executable, reason = self._reusable(key, step)
        if executable is None:
            started = time.perf_counter()
            executable = self.device.hooks.compile_graph(program=self.program, step=step, state=self.kv.state)
            if executable.cacheable:
                check_members(executable, Executable, self.device.name)
                self.device.timeline.note(logging.INFO, self.device.name, "compile", reason, since=started, key=key)
            if not self.device.cache.put(key, executable):
                return self._run_once(executable, step)
        return self._timed(executable, step)

    def _reusable(self, key: Hashable, step: Step) -> tuple[Executable | None, str]:
        """Return the cached executable, ready to run, or else None and the reason why one must be compiled."""
        device = self.device
        executable = device.cache.get(key)
        if executable is None:
            return None, "nothing is cached for it"
        reuse = device.hooks.check_reuse(executable=executable, step=step, state=self.kv.state)
        if reuse.verdict is Verdict.REBUILD:
            device.cache.discard(key)
            return None, reuse.reason
        if reuse.verdict is Verdict.REBIND:
            started = time.perf_counter()
            device.cache.rebind(key, self.kv.state)
            device.timeline.note(logging.DEBUG, device.name, "rebind", reuse.reason, since=started, key=key)
        return executable, ""

    def _run_once(self, executable: Executable, step: Step) -> Outputs:
        if executable.cacheable and not self._warned:
            self._warned = True
            log.warning(
                "an executable of %s does not fit the graph cache of %s, so it is compiled for every step; "
                "free memory, or raise the backend option graph_cache_bytes",
                format_bytes(executable.nbytes),
                self.device.name,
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
