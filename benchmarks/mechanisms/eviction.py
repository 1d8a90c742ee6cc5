"""Replays traces of step shapes through each eviction policy, beside the optimal offline one."""

import random
from collections.abc import Hashable

from benchmarks.mechanisms.traffic import Shape, record
from benchmarks.publish import publish, table
from runtime_core.backend import Executable, GraphCache
from runtime_core.backend.caches.eviction import POLICIES

STEPS = 20_000
CAPACITIES = (8, 12, 16, 64)  # llama.cpp's CANN backend keeps 12, and our default is 64


class Nothing(Executable):
    """A placeholder to put in the cache. It is never run."""

    def run(self, step):
        raise NotImplementedError


def key(shape: Shape) -> Hashable:
    """The key that a graph-capturing device gives a step: its sizes, KV length included, raised to powers of two."""
    return tuple(2 ** (size - 1).bit_length() for size in (shape.tokens, shape.sequences, max(256, shape.longest)))


def traces(steps: int = STEPS) -> dict[str, list[Hashable]]:
    drafts = [key(shape) for shape in record(users=2, steps=steps, drafted=lambda draw: draw.randint(0, 7)).steps]
    draw = random.Random(0)
    scanned = []
    for index, recurring in enumerate(drafts):
        one_offs = draw.randint(5, 40) if draw.random() < 0.01 else 0
        scanned += [recurring, *((index, n) for n in range(one_offs))]
    return {
        "Chat": [key(shape) for shape in record(users=1, steps=steps).steps],
        "Batches": [key(shape) for shape in record(users=16, steps=steps).steps],
        "Draft verification": drafts,
        "Drafts, with scans of one-off shapes": scanned[:steps],
    }


def hit_rate(keys: list[Hashable], capacity: int, **policy: str) -> float:
    cache = GraphCache(max_entries=capacity, **policy)
    for each in keys:
        if cache.get(each) is None:
            cache.put(each, Nothing())
    return 100 * cache.stats()["hits"] / len(keys)


def optimal_hit_rate(keys: list[Hashable], capacity: int) -> float:
    """The hit rate in per cent under Belady's rule, which evicts the entry whose next use is farthest away."""
    next_use = []
    upcoming = {}
    for index in reversed(range(len(keys))):
        next_use.append(upcoming.get(keys[index], len(keys)))
        upcoming[keys[index]] = index
    held = {}
    hits = 0
    for each, later in zip(keys, reversed(next_use), strict=True):
        hits += each in held
        if each not in held and len(held) == capacity:
            del held[max(held, key=held.get)]
        held[each] = later
    return 100 * hits / len(keys)


def main() -> None:
    rows = []
    for name, keys in traces().items():
        for index, capacity in enumerate(CAPACITIES):
            rates = [
                *(hit_rate(keys, capacity, eviction=policy) for policy in POLICIES),
                optimal_hit_rate(keys, capacity),
            ]
            title = ["", ""] if index else [name, f"{len(set(keys)):,}"]
            rows.append(
                [*title, capacity, *(f"{rate:.1f}" for rate in rates), f"{rates[-1] - hit_rate(keys, capacity):.1f}"]
            )
    header = ["Trace", "Shapes", "Entries", *(f"`{policy}`" for policy in POLICIES), "Optimal", "Default's shortfall"]
    publish("caches.md", "eviction", table(header, rows))
