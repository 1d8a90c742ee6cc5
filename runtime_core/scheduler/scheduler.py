"""Runs one graph on one device, through the hooks alone."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

from runtime_core import checks
from runtime_core.backend import DeviceOptions, Executable, GraphCache, Limits, MemoryPool, Program, Verdict
from runtime_core.backend.hooks import DeviceHooks, bind_hooks
from runtime_core.errors import DeviceError, Error, OutOfMemory, format_bytes
from runtime_core.graph import Graph, Outputs, Step, ops
from runtime_core.log import TRACE
from runtime_core.scheduler.kv_store import KVStore
from runtime_core.scheduler.placement import Placement
from runtime_core.scheduler.validation import validate_step

log = logging.getLogger(__name__)

_KV_SHARE = 0.8  # of the memory that the weights leave; the rest is for scratch and cached graphs
_program_serials = itertools.count(1)


class Scheduler:
    """One thread makes every call, from construction to `close`."""

    def __init__(self, graph: Graph, placement: Placement, options: DeviceOptions, limits: Limits) -> None:
        self.placement = placement
        self.steps = 0
        self.backend_seconds = 0.0
        self._serial = next(_program_serials)
        self._vocab_size = min(node.table.rows for node in graph.find(ops.Embed))
        started = time.perf_counter()
        with self._as_error("load the model"):
            assert placement.plugin.hooks is not None
            opened = placement.plugin.hooks.open_device(device=placement.device, options=options)
            checks.known(f"{placement} option", options.given, options.offered)
            self._hooks = bind_hooks(DeviceHooks, opened)
            self._check_support(graph)
            self._pool: MemoryPool = self._hooks.memory_pool()
            self._cache: GraphCache = self._hooks.graph_cache()
            self.program: Program = self._hooks.load_graph(graph=graph, limits=limits)
        self.kv = KVStore(self._pool, self.program.block_bytes, self._hooks)
        seconds, size = time.perf_counter() - started, format_bytes(self.program.nbytes)
        log.info("loaded %s of weights on %s with %d threads in %.2f s", size, placement, options.threads, seconds)

    @property
    def kv_budget(self) -> int:
        """The bytes that KV may take unless the user says otherwise."""
        return int(max(0, self.placement.device.free_bytes - self.program.nbytes) * _KV_SHARE)

    def run(self, step: Step) -> Outputs:
        program, state = self.program, self.kv.state
        validate_step(
            step,
            program.limits,
            vocab_size=self._vocab_size,
            context=state.context,
            blocks=state.blocks,
            block_size=program.block_size,
        )
        try:
            executable = self._executable_for(step)
            started = time.perf_counter()
            outputs = executable.run(step)
        except Exception:
            with self._as_error("run a step"):  # entered only on failure, to keep it off the path of every token
                raise
        seconds = time.perf_counter() - started
        self.steps += 1
        self.backend_seconds += seconds
        if log.isEnabledFor(TRACE):
            shape = f"{len(step.tokens)} tokens of {len(step.past_lengths)} sequences"
            log.log(TRACE, "step %d: %s in %.2f ms", self.steps, shape, 1000 * seconds)
        return outputs

    def stats(self) -> dict[str, Any]:
        return {"graph_cache": self._cache.stats(), "pool": self._pool.stats()}

    def close(self) -> None:
        self._cache.clear()
        self.kv.reset(context=0, max_blocks=0)
        self.program.close()
        self._pool.trim()

    def _executable_for(self, step: Step) -> Executable:
        state = self.kv.state
        key = (self._serial, self._hooks.graph_key(program=self.program, step=step))
        executable = self._cache.get(key)
        if executable is None:
            reason = "nothing is cached for it"
        else:
            reuse = self._hooks.check_reuse(executable=executable, step=step, state=state)
            if reuse.verdict is Verdict.REUSE:
                return executable
            if reuse.verdict is Verdict.REBIND:
                log.debug("rebinding %r: %s", key[1], reuse.reason)
                self._cache.rebind(key, state)
                return executable
            reason = reuse.reason
            self._cache.discard(key)
        log.info("compiling %r: %s", key[1], reason)
        compiled: Executable = self._hooks.compile_graph(program=self.program, step=step, state=state)
        self._cache.put(key, compiled)
        return compiled

    def _check_support(self, graph: Graph) -> None:
        for node in graph.nodes:
            if not self._hooks.supports(node=node):
                raise DeviceError(f"{self.placement} cannot run {node}; choose another device, such as numpy")

    @contextlib.contextmanager
    def _as_error(self, action: str) -> Iterator[None]:
        """Whatever a backend raises reaches the user as an `Error`."""
        try:
            yield
        except Error:
            raise
        except MemoryError as error:
            raise OutOfMemory(f"{self.placement} has no memory to {action}; use a smaller model or context") from error
        except Exception as error:
            cause = f"{type(error).__name__}: {error!s:.400}"
            raise DeviceError(f"{self.placement} failed to {action} ({cause}); try another device") from error
