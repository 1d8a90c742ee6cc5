"""Checks that nothing cached goes stale, and that nothing leaks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from unittest import SkipTest

from runtime_core.backend import Verdict
from runtime_core.testing.pair import Pair, paired_model
from runtime_core.testing.subject import Subject, expect

_POOLS = ("vmm", "priority", "buffer")


def reuse_checks() -> Iterator[tuple[str, Callable[[Subject], None]]]:
    yield "padding: only real rows reach KV", _padding
    yield "stale buffers: ids are never used twice", _ids
    yield "stale buffers: check_reuse notices new ones", _noticing
    yield "stale buffers: a rebind takes up the new ones", _rebinding
    yield "stale buffers: a larger context", _context
    for pool in _POOLS:
        yield f"growth: in mid-answer, with the pool {pool}", partial(_growth, pool)
    yield "placement: kv_layout describes the loaded program", _kv_layout
    yield "eviction: with room for one executable", _eviction
    yield "keys: moving on a token compiles nothing", _keys
    yield "leaks: a repeated workload adds nothing", _repeats
    yield "leaks: closing gives everything back", _closing


def _workload(pair: Pair) -> None:
    pair.reset(256)
    for counts in ([20], [1], [1], [1, 9], [1, 1], [1, 1, 4], [1, 1, 1], [40], [1], [1]):
        pair.advance(counts)


def _decode(pair: Pair, steps: int, sequences: int = 1) -> None:
    for _ in range(steps):
        pair.advance([1] * sequences)


def _padding(subject: Subject) -> None:
    """Steps of odd sizes, which a backend pads, follow steps of other sequences, whose inputs may linger."""
    with paired_model(subject) as pair:
        pair.advance([3, 2, 1, 4, 2, 1, 3, 2])
        for _ in range(3):
            for counts in ([1] * 8, [1] * 5, [1] * 3, [0, 0, 0, 0, 0, 0, 0, 7], [5], [0, 3]):
                pair.advance(counts)
        _decode(pair, 2, sequences=8)


def _ids(subject: Subject) -> None:
    with paired_model(subject) as pair:
        pool = pair.device.pool
        ids = []
        for _ in range(8):  # the pool gives the same memory each time
            buffer = pool.allocate(4096)
            ids.append(pair.device.hooks.buffer_id(buffer=buffer))
            pool.free(buffer)
        expect(len(set(ids)) == len(ids), f"buffer_id gave {ids} for different buffers; never use an address")


def _noticing(subject: Subject) -> None:
    with paired_model(subject) as pair:
        _decode(pair, 4)
        hooks = pair.device.hooks
        step = pair.last_step
        state = pair.runner.kv.state
        executable = hooks.compile_graph(program=pair.runner.program, step=step, state=state)
        renewed = replace(state, buffer_ids=tuple(max(state.buffer_ids) + 1 + i for i in range(len(state))))
        try:
            for given, reusable in ((state, True), (renewed, False)) if executable.cacheable else ():
                verdict = hooks.check_reuse(executable=executable, step=step, state=given).verdict
                expect(
                    (verdict is Verdict.REUSE) == reusable,
                    f"check_reuse says {verdict.name} for {'the same' if reusable else 'new'} buffers",
                )
        finally:
            executable.close()


def _rebinding(subject: Subject) -> None:
    """An executable that kept the old buffers would find them emptied, or would miss a change to the new ones."""
    with paired_model(subject, pool="buffer") as pair:
        pair.advance([9])
        _decode(pair, 4)
        pair.grow()
        _decode(pair, 2)
        pair.grow()
        pair.zero_kv()
        _decode(pair, 4)


def _context(subject: Subject) -> None:
    with paired_model(subject) as pair:
        for context in (40, 300, 40):
            pair.reset(context)
            pair.advance([context - 6])
            _decode(pair, 6)


def _growth(pool: str, subject: Subject) -> None:
    with paired_model(subject) as pair:
        if pool not in pair.device.pool.strategies:
            raise SkipTest(f"{subject.name} has no virtual memory")
        pair.device.pool.switch(pool)
        for _ in range(4):
            pair.advance([30, 17])
            _decode(pair, 3, sequences=2)
            pair.grow()
        _decode(pair, 3, sequences=2)


def _kv_layout(subject: Subject) -> None:
    with paired_model(subject) as pair:
        layout = pair.device.hooks.kv_layout()
        if layout is None:
            raise SkipTest(f"{subject.name} has no kv_layout hook, so placement assumes 16-bit KV")
        program = pair.runner.program
        stated = layout.block_size, sum(map(layout.block_bytes, pair.runner.graph.nodes))
        loaded = program.block_size, sum(program.block_bytes.values())
        expect(stated == loaded, f"a block's tokens and bytes are {loaded} in the program, but {stated} by kv_layout")


def _eviction(subject: Subject) -> None:
    with paired_model(subject, graph_cache_entries=1) as pair:
        for _ in range(2):
            _workload(pair)
            pair.device.cache.evict_all("the check asks for it")
            _decode(pair, 3, sequences=3)


def _keys(subject: Subject) -> None:
    with paired_model(subject) as pair:
        pair.advance([70])
        _decode(pair, 4)
        before = pair.device.cache.stats()["compiles"]
        _decode(pair, 20)
        compiles = pair.device.cache.stats()["compiles"] - before
        expect(compiles <= 2, f"20 decode steps compiled {compiles} times; key by shape, not by position or length")


def _repeats(subject: Subject) -> None:
    with paired_model(subject) as pair:
        held = []
        for _ in range(5):
            _workload(pair)
            held.append((pair.device.cache.nbytes, pair.device.pool.stats()["used_bytes"]))
        expect(held[-1] == held[-2], f"the cache's and pool's bytes went {held}")


def _closing(subject: Subject) -> None:
    with paired_model(subject) as pair:
        _workload(pair)
    left = pair.device.pool.stats()
    expect(left["used_bytes"] == left["reserved_bytes"] == 0, f"after close, the pool still has {left}")
