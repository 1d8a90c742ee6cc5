"""A stand-in backend: NumPy's, with every call recorded and faults on request. It is never chosen automatically."""

import dataclasses
import threading

from runtime_core.backend import HostPool, hookimpl, host_device
from runtime_core.reference.device import NumpyDevice


class MovingPool(HostPool):
    """Like a device without virtual memory: a buffer that grows is replaced."""

    def grow(self, buffer, nbytes):
        return False


class Probe(NumpyDevice):
    def __init__(self):
        super().__init__(threads=1)
        self.calls, self.steps, self.threads = [], [], set()
        self.pool = HostPool()
        self.before_run = lambda step: None
        self.key = lambda step: "any step"
        self.verdict = None
        self.refused = ()

    def plugin(self):
        device = dataclasses.replace(host_device(priority=0), automatic=False)
        hooks = {"list_devices": hookimpl(lambda: [device]), "open_device": hookimpl(lambda: self)}
        return {"API_VERSION": 1, **hooks}

    def record(self, call):
        self.calls.append(call)
        self.threads.add(threading.current_thread())

    @hookimpl
    def supports(self, node):
        return not isinstance(node, self.refused)

    @hookimpl
    def memory_pool(self):
        return self.pool

    @hookimpl
    def load_graph(self, graph, limits):
        self.record("load_graph")
        program = super().load_graph(graph, limits)
        program.close = lambda: self.record("close program")
        return program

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
