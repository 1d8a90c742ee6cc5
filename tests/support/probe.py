"""A stand-in backend: NumPy's, with every call recorded and faults on request. It is never chosen automatically."""

import dataclasses
import threading

from runtime_core.backend import GraphCache, MemoryPool, hookimpl, host_allocator, host_device
from runtime_core.reference.device import KV_LAYOUT, NumpyDevice


def as_plugin(open_device, **changes):
    """The attributes of a plugin with one device, for `install_plugin`."""
    device = dataclasses.replace(host_device(priority=0), **{"automatic": False, **changes})
    hooks = {"list_devices": hookimpl(lambda: [device]), "open_device": hookimpl(lambda: open_device())}
    return {"API_VERSION": 1, **hooks}


class Probe(NumpyDevice):
    def __init__(self):
        super().__init__(threads=1)
        self.calls, self.steps, self.threads = [], [], set()
        self.pool, self.cache = MemoryPool(host_allocator()), GraphCache(max_entries=4)
        self.block_size, self.max_sequences = 16, None
        self.before_run = lambda step: None
        self.key = lambda step: "any step"
        self.verdict, self.closes = None, 0
        self.refuses = lambda node: False

    def plugin(self, **changes):
        return as_plugin(lambda: self, **changes)

    def record(self, call):
        self.calls.append(call)
        self.threads.add(threading.current_thread())

    @hookimpl
    def supports(self, node):
        return not self.refuses(node)

    @hookimpl
    def memory_needed(self, node):
        """Like a card, it holds every weight, where NumPy leaves experts in their file."""
        return sum(weight.nbytes for weight in node.weights)

    @hookimpl
    def kv_layout(self):
        return dataclasses.replace(KV_LAYOUT, block_size=self.block_size)

    @hookimpl
    def memory_pool(self):
        return self.pool

    @hookimpl
    def graph_cache(self):
        return self.cache

    @hookimpl
    def load_graph(self, graph, limits):
        self.record("load_graph")
        program = super().load_graph(graph, limits)
        program.limits = dataclasses.replace(limits, sequences=self.max_sequences or limits.sequences)
        program.block_bytes = {name: size // 16 * self.block_size for name, size in program.block_bytes.items()}
        program.block_size = self.block_size
        program.close = lambda: self.record("close program")
        return program

    @hookimpl
    def close_device(self):
        self.closes += 1

    @hookimpl
    def graph_key(self, step):
        self.record("graph_key")
        return self.key(step)

    @hookimpl
    def check_reuse(self, executable, state):
        self.record("check_reuse")
        return self.verdict or super().check_reuse(executable, state)

    @hookimpl
    def compile_graph(self, program, state):
        self.record("compile_graph")
        executable = super().compile_graph(program, state)
        run = executable.run

        def watched(step):
            self.record("run")
            self.steps.append(step)
            self.before_run(step)
            return run(step)

        executable.run, executable.close = watched, lambda: self.record("close executable")
        return executable


class Gate:
    """A `before_run` that holds the engine at one step until the test opens it."""

    def __init__(self, *, step):
        self._left, self.reached, self.open = step, threading.Event(), threading.Event()

    def __call__(self, step):
        self._left -= 1
        if self._left == 0:
            self.reached.set()
            assert self.open.wait(30)
