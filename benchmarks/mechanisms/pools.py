"""Replays allocation traces through the three pools, on the host's memory."""

import mmap
import statistics
import time
from collections.abc import Hashable, Iterator

from benchmarks.mechanisms.traffic import BLOCK, Recording, record
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend import MemoryPool, host_allocator, host_view
from runtime_core.formats import open_checkpoint
from runtime_core.graph import Graph, ops
from runtime_core.models import DecoderConfig, build_decoder
from runtime_core.scheduler.kv_groups import FULL

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 5
Event = tuple[Hashable, int, int]  # a buffer's name, its new size or 0 to free it, and the size that it may reach


def kv_growth(graph: Graph, recording: Recording) -> Iterator[Event]:
    """Yield the events of every KV buffer growing as it did in the recording and then being freed, twice over."""
    for blocks in [*recording.growth, 0] * 2:
        for node in graph.find(ops.KVWrite):
            yield node, blocks * BLOCK * node.width * 4, recording.max_blocks[FULL] * BLOCK * node.width * 4


def activations(graph: Graph, recording: Recording) -> Iterator[Event]:
    """Yield the events of allocating each node's result, and of freeing it once its last reader has run."""
    last_reader = {source: node for node in graph.nodes for source in node.inputs}
    for shape in recording.steps[:1500:25] + [shape for shape in recording.steps if shape.tokens > 16][:10]:
        for node in graph.nodes:
            yield node, 4 * node.width * (shape.sequences if node.selected else shape.tokens), 0
            yield from ((source, 0, 0) for source in set(node.inputs) if last_reader[source] is node)
        yield from ((node, 0, 0) for node in graph.nodes if node not in last_reader)


def requests(graph: Graph, recording: Recording) -> Iterator[Event]:
    """Yield the events of giving each request one buffer that grows with its KV."""
    block_bytes = BLOCK * graph.find(ops.KVWrite)[0].width * 4
    return ((request, blocks * block_bytes, 4800 // BLOCK * block_bytes) for request, blocks in recording.lives)


def replay(events: list[Event], strategy: str) -> tuple[float, float]:
    """Replay the events, writing to every new page. Returns the seconds, and peak reserved over peak live bytes."""
    pool = MemoryPool(host_allocator(), strategy=strategy)
    buffers = {}
    live = 0
    most = 0
    started = time.perf_counter()
    for name, nbytes, may_grow_to in events:
        old = buffers.pop(name, None)
        filled = old.nbytes if old else 0
        live += nbytes - filled
        most = max(most, live)
        if nbytes:
            buffers[name] = old if old and pool.grow(old, nbytes) else pool.allocate(nbytes, may_grow_to=may_grow_to)
            if old and buffers[name] is not old:
                pool.copy(old, buffers[name])
            host_view(buffers[name])[filled :: mmap.PAGESIZE] = 1
        if old and buffers.get(name) is not old:
            pool.free(old)
    return time.perf_counter() - started, pool.stats()["peak_bytes"] / most


def main() -> None:
    checkpoint = open_checkpoint(MODEL)
    recording = record(users=16, steps=10_000)
    graph = build_decoder(DecoderConfig.read(checkpoint), checkpoint)
    strategies = ("vmm", "priority", "buffer")
    rows = []
    for title, trace in {
        "KV growth": kv_growth,
        "Activations": activations,
        "A buffer for each request": requests,
    }.items():
        events = list(trace(graph, recording))
        rounds = [{strategy: replay(events, strategy) for strategy in strategies} for _ in range(ROUNDS)]
        seconds = {strategy: [each[strategy][0] for each in rounds] for strategy in strategies}
        for index, strategy in enumerate(strategies):
            rows.append(
                [
                    *(["", ""] if index else [title, f"{len(events):,}"]),
                    f"`{strategy}`",
                    f"{1000 * statistics.median(seconds[strategy]):,.0f}",
                    Ratio.of(seconds[strategy], seconds["vmm"]) if index else "",
                    f"{max(each[strategy][1] for each in rounds):.2f}",
                ]
            )
    header = ["Trace", "Events", "Pool", "Time, ms", "Over `vmm`", "Reserved over live"]
    publish("memory.md", "pools", table(header, rows))
