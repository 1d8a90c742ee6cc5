"""The backend of docs/writing-a-backend.md, with PyTorch in place of NumPy."""

from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F

from runtime_core import backend
from runtime_core.backend import hookimpl
from runtime_core.graph import ops

API_VERSION = 1
KV = backend.KVLayout(block_size=16, value_bytes=4)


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
    buffer = run.state[node.cache.name]
    cache = buffer.handle[: buffer.nbytes].view(torch.float32).view(-1, 2, node.cache.heads, node.cache.head_size)
    cache[run.step.new_slots(KV.block_size)] = new.view(-1, *cache.shape[1:])
    rows = []
    for sequence, (start, stop) in enumerate(pairwise(run.step.starts)):
        keys, values = cache[run.step.slots(sequence, KV.block_size)].permute(1, 2, 0, 3)
        own = queries[start:stop].unflatten(1, (node.heads, -1)).transpose(0, 1)
        seen = torch.ones(stop - start, keys.shape[1], dtype=bool).tril(run.step.past_lengths[sequence])
        rows.append(F.scaled_dot_product_attention(own, keys, values, seen, scale=node.scale, enable_gqa=True))
    return torch.cat(rows, dim=1).transpose(0, 1).flatten(1)


def rms_norm(node, run, x):
    runs = x.reshape(-1, node.gain.columns)
    return F.rms_norm(runs, runs.shape[1:], run.program.weights[node.gain][0], node.epsilon).view_as(x)


OPERATIONS = {
    ops.Embed: lambda node, run: run.program.weights[node.table][run.step.tokens],
    ops.Input: lambda node, run: torch.tensor(run.step.inputs[node.name]),
    ops.Linear: lambda node, run, x: F.linear(x, *(run.program.weights[weight] for weight in node.weights)),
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
        self.graph = graph
        self.limits = limits
        self.block_size = KV.block_size
        self.weights = {weight: torch.from_numpy(weight.to_float()) for weight in graph.weights}
        self.nbytes = sum(tensor.nbytes for tensor in self.weights.values())
        self.block_bytes = {node.name: KV.block_bytes(node) for node in graph.find(ops.KVWrite)}

    def close(self):
        self.weights.clear()


class TorchExecutable(backend.Executable):
    def __init__(self, program, state):
        self.program = program
        self.state = state

    def run(self, step):
        self.step = step
        values = {}
        for node in self.program.graph.nodes:
            values[node] = OPERATIONS[type(node)](node, self, *(values[source] for source in node.inputs))
        return {name: values[self.program.graph.outputs[name]].numpy() for name in step.outputs}


class TorchDevice:
    @hookimpl
    def supports(self, node):
        return node.causal and not node.window if isinstance(node, ops.Attention) else type(node) in OPERATIONS

    @hookimpl
    def kv_layout(self):
        return KV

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
        return backend.rebuild_if_moved(executable, state)

    @hookimpl
    def compile_graph(self, program, state):
        return TorchExecutable(program, state)
