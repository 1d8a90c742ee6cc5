"""A whole backend, on PyTorch. docs/writing-a-backend.md walks through it."""

from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F

from runtime_core import backend
from runtime_core.backend import hookimpl
from runtime_core.graph import ops

API_VERSION = 1
BLOCK = 16


@hookimpl
def list_devices():
    return [replace(backend.host_device(priority=0), automatic=False)]


@hookimpl
def open_device(options):
    torch.set_num_threads(options.threads)
    return TorchDevice()


class TorchAllocator(backend.Allocator):
    def free_bytes(self):
        return backend.available_memory()

    def allocate(self, nbytes):
        try:
            return torch.empty(nbytes, dtype=torch.uint8)
        except RuntimeError as error:
            raise MemoryError(error) from error

    def free(self, handle):
        """A tensor goes with its last reference."""

    def copy(self, source, target):
        target.handle[: source.nbytes] = source.handle[: source.nbytes]

    def zero(self, buffer, offset, nbytes):
        buffer.handle[offset : offset + nbytes] = 0


def rope(node, run, x):
    angles = torch.from_numpy(backend.rope_angles(run.step.positions, node.frequencies))
    a, b = x.unflatten(1, (-1, node.head_size)).chunk(2, dim=2)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=2).flatten(1)


def attention(node, run, queries, new):
    buffer, step, size, rows = run.state[node.cache.name], run.step, node.cache.head_size, []
    cache = buffer.handle[: buffer.nbytes].view(torch.float32).view(-1, 2, node.cache.heads, size)
    for table, length, (start, stop) in zip(step.block_tables, step.lengths, pairwise(step.starts), strict=True):
        index = torch.arange(length)
        slots = torch.tensor(table)[index // BLOCK] * BLOCK + index % BLOCK
        cache[slots[start - stop :]] = new[start:stop].unflatten(2, (-1, size))
        keys, values = cache[slots].permute(1, 2, 0, 3)
        own, seen = queries[start:stop].unflatten(1, (-1, size)).transpose(0, 1), index[start - stop :, None] >= index
        mixed = F.scaled_dot_product_attention(own, keys, values, seen, scale=node.scale, enable_gqa=True)
        rows.append(mixed.transpose(0, 1).flatten(1))
    return torch.cat(rows)


def rms_norm(node, run, x):
    size = node.gain.columns
    return F.rms_norm(x.unflatten(1, (-1, size)), [size], run.weights[node.gain][0], node.epsilon).flatten(1)


OPERATIONS = {
    ops.Embed: lambda node, run: run.weights[node.table][run.step.tokens],
    ops.Input: lambda node, run: torch.tensor(run.step.inputs[node.name]),
    ops.Linear: lambda node, run, x: F.linear(x, *(run.weights[weight] for weight in node.weights)),
    ops.RMSNorm: rms_norm,
    ops.RoPE: rope,
    ops.KVWrite: lambda node, run, keys, values: torch.stack([keys, values], dim=1),  # attention stores them
    ops.Attention: attention,
    ops.SiLU: lambda node, run, x: F.silu(x),
    ops.Add: lambda node, run, left, right: left + right,
    ops.Multiply: lambda node, run, left, right: left * right,
    ops.SelectRows: lambda node, run, x: x[run.step.rows],
    ops.Argmax: lambda node, run, x: torch.from_numpy(backend.argmax(x.numpy())),
}


class TorchProgram(backend.Program):
    def __init__(self, graph, limits):
        self.graph, self.limits, self.block_size = graph, limits, BLOCK
        self.weights = {weight: torch.from_numpy(weight.to_float()) for weight in graph.weights}
        self.nbytes = sum(tensor.nbytes for tensor in self.weights.values())
        self.block_bytes = {node.name: BLOCK * 2 * node.width * 4 for node in graph.find(ops.KVWrite)}

    def close(self):
        self.weights.clear()


class TorchExecutable(backend.Executable):
    def __init__(self, program, state):
        self.graph, self.weights, self.state = program.graph, program.weights, state

    def bind(self, state):
        self.state = state

    def run(self, step):
        self.step, values = step, {}
        for node in self.graph.nodes:
            values[node] = OPERATIONS[type(node)](node, self, *(values[source] for source in node.inputs))
        return {name: values[self.graph.outputs[name]].numpy() for name in step.outputs}


class TorchDevice:
    @hookimpl
    def supports(self, node):
        return node.causal and not node.window if isinstance(node, ops.Attention) else type(node) in OPERATIONS

    @hookimpl
    def memory_pool(self):
        return backend.MemoryPool(TorchAllocator())

    @hookimpl
    def buffer_id(self, buffer):
        return buffer.serial

    @hookimpl
    def graph_cache(self):
        return backend.GraphCache()

    @hookimpl
    def load_graph(self, graph, limits):
        return TorchProgram(graph, limits)

    @hookimpl
    def graph_key(self):
        return "any step"

    @hookimpl
    def check_reuse(self, executable, state):
        return backend.rebind_if_changed(executable, state)

    @hookimpl
    def compile_graph(self, program, state):
        return TorchExecutable(program, state)
