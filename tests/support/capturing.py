"""A stand-in for a device that captures graphs: it pads steps to a bucket and freezes its buffers at capture."""

from collections import Counter
from dataclasses import replace

import numpy as np

from runtime_core.backend import REUSE, MemoryPool, Reuse, Verdict, hookimpl, host_allocator, what_grew
from runtime_core.graph import Recurrence, ops
from runtime_core.reference.device import NumpyDevice, NumpyExecutable
from tests.support.probe import as_plugin


class Captured(NumpyExecutable):
    nbytes = 1000

    def __init__(self, device, program, step, state):
        self.device, self.size, self.closed = device, device.bucket(step), False
        frozen = {name: replace(buffer) for name, buffer in state.items()}
        super().__init__(program, state)
        self.frozen = NumpyExecutable(program, replace(state, buffers=frozen))

    def unbind(self):
        return False

    def run(self, step):
        assert not self.closed
        outputs = self.frozen.run(self.padded(step))
        graph = self._program.graph
        return {
            name: rows if graph.outputs[name].selected else rows[: len(step.tokens)] for name, rows in outputs.items()
        }

    def padded(self, step):
        """Each padding row is a sequence of its own, in the block that `padding_block` names."""
        extra = self.size - len(step.tokens)
        tables, windows = (np.pad(step.tables(windowed=each), [(0, extra), (0, 0)]) for each in (False, True))
        tables[len(step.block_tables) :, 0] = self.device.padding_block(step)
        given = self._program.graph.find(ops.Input)
        return replace(
            step,
            **{name: np.pad(getattr(step, name), (0, extra)) for name in ("tokens", "positions", "past_lengths")},
            starts=np.append(step.starts, len(step.tokens) + 1 + np.arange(extra)),
            block_tables=tables,
            window_tables=windows,
            recurrence=step.recurrence and Recurrence(*(np.pad(each, (0, extra)) for each in step.recurrence)),
            inputs={x.name: np.pad(step.inputs[x.name], [(0, 0 if x.selected else extra), (0, 0)]) for x in given},
        )

    def close(self):
        self.closed = True


class Capturing(NumpyDevice):
    """It captures a shape only once that has recurred."""

    executable = Captured

    def __init__(self):
        super().__init__(threads=1)
        self.seen = Counter()

    @classmethod
    def plugin(cls):
        return as_plugin(cls)

    def bucket(self, step):
        count = len(step.tokens)
        return count if count > 16 else 2 ** (count - 1).bit_length()

    def padding_block(self, step):
        return 0

    @hookimpl
    def memory_pool(self):
        return MemoryPool(host_allocator())

    @hookimpl
    def graph_key(self, step):
        return self.bucket(step)

    @hookimpl
    def check_reuse(self, executable, state):
        bound = executable.state
        if bound.buffer_ids != state.buffer_ids or what_grew(bound, state):
            return Reuse(verdict=Verdict.REBUILD, reason="KV changed")
        return REUSE

    @hookimpl
    def compile_graph(self, program, step, state):
        self.seen[self.bucket(step)] += 1
        executable = self.executable(self, program, step, state)
        executable.cacheable = self.seen[self.bucket(step)] > 1
        return executable
