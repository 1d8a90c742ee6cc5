"""The graph cache alone, and under a stand-in device that captures."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.mechanisms.eviction import hit_rate, optimal_hit_rate, traces
from runtime_core import LLM, OptionError
from runtime_core.backend import DeviceOptions, GraphCache
from tests.support.capturing import Capturing
from tests.support.tiny import random_tokens

POLICIES = ["frequency", "recency", "ring"]
GREEDY = {"temperature": 0, "ignore_eos": True}


class Entry:
    def __init__(self, nbytes=1, cacheable=True):
        self.nbytes, self.cacheable, self.closes = nbytes, cacheable, 0

    def close(self):
        self.closes += 1


def replay(cache, keys):
    for key in keys:
        if cache.get(key) is None:
            cache.put(key, Entry())
    return cache


@pytest.mark.parametrize("policy", POLICIES)
@given(steps=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 120)), min_size=20), entries=st.integers(1, 6))
def test_both_bounds_hold_and_whatever_leaves_is_closed_once(policy, steps, entries):
    cache, kept = GraphCache(max_entries=entries, max_bytes=100, eviction=policy), []
    for key, nbytes in steps:
        if cache.get(key) is None:
            entry = Entry(nbytes)
            assert cache.put(key, entry) == (nbytes <= 100)
            assert entry.closes == 0
            kept += [entry] * (nbytes <= 100)
        stats, live = cache.stats(), [entry.nbytes for entry in kept if not entry.closes]
        assert (stats["entries"], stats["bytes"], stats["evictions"]) == (len(live), sum(live), len(kept) - len(live))
        assert len(live) <= entries
        assert sum(live) <= 100
    cache.clear()
    assert {entry.closes for entry in kept} <= {1}


def test_a_look_up_creates_nothing():
    cache = GraphCache()
    for key in range(5000):
        assert cache.get(key) is None
    assert (cache.stats()["entries"], len(cache._policy._history)) == (0, 0)
    assert len(replay(cache, range(5000))._policy._history) <= 1024


@pytest.mark.parametrize(("policy", "evicted"), [("ring", "a"), ("recency", "b"), ("frequency", "c")])
def test_each_policy_has_its_victim(policy, evicted):
    cache = replay(GraphCache(max_entries=3, eviction=policy), "ababab" + "ca" + "d")
    assert [key for key in "abc" if cache.get(key) is None] == [evicted]


def test_by_default_a_scan_displaces_nothing_that_recurs():
    cache = replay(GraphCache(max_entries=4), [*"abc" * 20, *range(30)])
    assert all(map(cache.get, "abc"))


@pytest.mark.parametrize(("name", "keys"), traces(steps=5000).items(), ids=lambda value: str(value)[:20])
def test_the_default_policy_is_within_three_points_of_the_optimal(name, keys):
    assert hit_rate(keys, 32) > optimal_hit_rate(keys, 32) - 3


def test_old_favourites_fade():
    cache = replay(GraphCache(max_entries=4), "abc" * 200 + "xyz" * 200)
    assert all(map(cache.get, "xyz"))


def test_the_byte_bound_is_a_share_of_free_memory_and_shrinks_under_pressure():
    cache, free = GraphCache(), [2000]
    cache.configure(DeviceOptions(threads=1), lambda: free[0])
    for key in range(9):
        cache.put(key, Entry(20))
    assert cache.nbytes == 100
    free[0] = 10
    cache.shrink()
    assert cache.nbytes == 40
    free[0] = 2000
    for key in range(9):
        cache.put(key, Entry(20))
    assert cache.nbytes == 100


@pytest.fixture
def _capturing(install_plugin):
    install_plugin("capturing", **Capturing.plugin())


@pytest.mark.usefixtures("_capturing")
def test_a_varied_workload_compiles_nothing_once_warm_and_one_off_shapes_leave_no_entry(tiny):
    with LLM(tiny, device="capturing") as llm:
        counters = []
        for length in range(20, 26):
            for batch in (1, 3, 8):
                llm.generate_batch([[5]] * batch, max_tokens=4, **GREEDY)
            llm.logits(random_tokens(length))
            counters.append(llm.stats()["graph_cache"])
    assert {(each["entries"], each["bytes"], each["compiles"]) for each in counters} == {(3, 3000, 3)}
    assert counters[-1]["uncached"] == 3 + 6


@pytest.mark.usefixtures("_capturing")
def test_an_executable_over_the_bound_runs_uncached_with_a_warning(tiny, caplog):
    with (
        LLM(tiny, device="capturing", backend_options={"graph_cache_bytes": "999"}) as llm,
        LLM(tiny, device="numpy") as alone,
    ):
        assert (
            llm.generate([5], max_tokens=9, **GREEDY).token_ids == alone.generate([5], max_tokens=9, **GREEDY).token_ids
        )
        assert llm.stats()["graph_cache"]["entries"] == 0
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "raise the backend option graph_cache_bytes" in warning.getMessage()


@pytest.mark.usefixtures("_capturing")
def test_what_cannot_rebind_is_closed_before_its_buffers_are_freed(tiny):
    with LLM(tiny, device="capturing") as llm:
        llm.generate([5], max_tokens=4, **GREEDY)
        assert llm.stats()["graph_cache"]["entries"] == 1
        llm.reset()
        assert llm.stats()["graph_cache"]["entries"] == 0


@pytest.mark.parametrize(
    "options", [{"eviction": "random"}, {"graph_cache_entries": 0}, {"graph_cache_bytes": "lots"}], ids=str
)
def test_an_illegal_option(options, tiny):
    with pytest.raises(OptionError, match=f"backend option {next(iter(options))} is"):
        LLM(tiny, device="numpy", backend_options=options)
