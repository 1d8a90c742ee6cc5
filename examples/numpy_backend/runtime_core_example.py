"""A whole backend that needs only NumPy, to copy as a start. docs/writing-a-backend.md walks through it."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from runtime_core import backend
from runtime_core.backend import hookimpl
from runtime_core.graph import ops

API_VERSION = 1
KV = backend.KVLayout(block_size=16, value_bytes=4)


@hookimpl
def list_devices():
    return [replace(backend.host_device(priority=0), automatic=False)]


@hookimpl
def open_device():
    return ExampleDevice()


def rms_norm(node, run, x):
    runs = x.reshape(-1, node.gain.columns)
    normed = runs / np.sqrt((runs * runs).mean(axis=1, keepdims=True) + node.epsilon)
    return (normed * run.weights[node.gain]).reshape(x.shape)


def rope(node, run, x):
    angles = backend.rope_angles(run.step.positions, node.frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = np.split(x.reshape(len(x), -1, node.head_size), 2, axis=2)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2).reshape(x.shape)


def kv_write(node, run, keys, values):
    cache = backend.host_view(run.state[node.name]).view(np.float32).reshape(-1, 2, node.heads, node.head_size)
    cache[run.step.new_slots(KV.block_size)] = np.hstack([keys, values]).reshape(-1, *cache.shape[1:])
    return cache


def attention(node, run, queries, cache):
    rows = []
    for sequence, (start, stop) in enumerate(pairwise(run.step.starts)):
        seen = cache[run.step.slots(sequence, KV.block_size)].repeat(node.heads // node.cache.heads, axis=2)
        keys, values = seen.transpose(1, 2, 0, 3)  # each is [heads, length, head size]
        own = queries[start:stop].reshape(stop - start, node.heads, -1).swapaxes(0, 1)
        causal = np.tri(stop - start, len(seen), run.step.past_lengths[sequence], dtype=bool)
        scores = np.where(causal, own @ keys.swapaxes(1, 2) * node.scale, -np.inf)
        shares = np.exp(scores - scores.max(axis=2, keepdims=True))
        rows.append((shares @ values / shares.sum(axis=2, keepdims=True)).swapaxes(0, 1).reshape(stop - start, -1))
    return np.concatenate(rows)


OPERATIONS = {
    ops.Embed: lambda node, run: run.weights[node.table][run.step.tokens],
    ops.Input: lambda node, run: run.step.inputs[node.name],
    ops.Linear: lambda node, run, x: x @ run.weights[node.weight].T + run.weights.get(node.bias, 0),
    ops.RMSNorm: rms_norm,
    ops.RoPE: rope,
    ops.KVWrite: kv_write,
    ops.Attention: attention,
    ops.SiLU: lambda node, run, x: x / 2 * (1 + np.tanh(x / 2)),
    ops.Add: lambda node, run, left, right: left + right,
    ops.Multiply: lambda node, run, left, right: left * right,
    ops.SelectRows: lambda node, run, x: x[run.step.rows],
    ops.Argmax: lambda node, run, x: backend.argmax(x),
}


class ExampleProgram(backend.Program):
    def __init__(self, graph, limits):
        self.graph = graph
        self.limits = limits
        self.weights = {weight: weight.to_float() for weight in graph.weights}
        self.nbytes = sum(values.nbytes for values in self.weights.values())
        self.block_size = KV.block_size
        self.block_bytes = {node.name: KV.block_bytes(node) for node in graph.find(ops.KVWrite)}

    def close(self):
        self.weights.clear()


class ExampleExecutable(backend.Executable):
    def __init__(self, program, state):
        self.graph = program.graph
        self.weights = program.weights
        self.bind(state)

    def bind(self, state):
        self.state = state

    def run(self, step):
        self.step = step
        values = {}
        for node in self.graph.nodes:
            values[node] = OPERATIONS[type(node)](node, self, *(values[source] for source in node.inputs))
        return {name: values[self.graph.outputs[name]] for name in step.outputs}


class ExampleDevice:
    @hookimpl
    def supports(self, node):
        return node.causal and not node.window if isinstance(node, ops.Attention) else type(node) in OPERATIONS

    @hookimpl
    def kv_layout(self):
        return KV

    @hookimpl
    def memory_pool(self):
        return backend.MemoryPool(backend.host_allocator())

    @hookimpl
    def buffer_id(self, buffer):
        return buffer.serial

    @hookimpl
    def graph_cache(self):
        return backend.GraphCache()

    @hookimpl
    def load_graph(self, graph, limits):
        return ExampleProgram(graph, limits)

    @hookimpl
    def graph_key(self):
        return "any step"

    @hookimpl
    def check_reuse(self, executable, state):
        return backend.rebind_if_changed(executable, state)

    @hookimpl
    def compile_graph(self, program, state):
        return ExampleExecutable(program, state)
