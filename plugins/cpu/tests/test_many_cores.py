"""How work and weights are shared among cores and NUMA nodes. The nodes are made up."""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import pytest

from runtime_core import LLM
from runtime_core.testing.tiny import random_tokens, write_tiny_model
from runtime_core_cpu import numa, threads
from runtime_core_cpu.library import library

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's NUMA nodes are used")
PAGE = mmap.PAGESIZE


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("cores") / "model.gguf", types=["Q8_0"])


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Nodes 0 and 2 have four cores each, whose second threads are the CPUs 8 to 15."""
    for cpu in range(16):
        (tmp_path / f"cpu/cpu{cpu}/node{cpu % 8 // 4 * 2}").mkdir(parents=True)
        (tmp_path / f"cpu/cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu/cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    (tmp_path / "node").mkdir()
    (tmp_path / "node/online").write_text("0,2\n")
    monkeypatch.setattr(numa, "_CPUS", tmp_path / "cpu")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


def test_nodes_count_only_if_the_threads_need_more_than_one(two_sockets, monkeypatch):
    assert numa.nodes_for(4) == {}
    assert numa.nodes_for(5) == {0: [0, 1, 2, 3, 8, 9, 10, 11], 2: [4, 5, 6, 7, 12, 13, 14, 15]}
    assert list(numa.share_of_each_cpu(numa.nodes_for(8))) == [0, 0, 0, 0, 1, 1, 1, 1] * 2
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6, 7})
    assert numa.nodes_for(8) == {}


def test_matrices_that_are_multiplied_together_are_divided_by_their_rows():
    queries, keys = numa.Region(10 * PAGE, 60 * PAGE, rows=600), numa.Region(100 * PAGE + 64, 40 * PAGE, rows=200)
    pages = [(start // PAGE, end // PAGE, share) for start, end, share in numa.divide([queries, keys], 2)]
    assert pages == [(10, 50, 0), (50, 70, 1), (100, 140, 1)]


@pytest.mark.parametrize("own_share", range(3))
def test_a_thread_begins_with_its_nodes_share_and_then_helps_the_others(own_share):
    shares = bytes([own_share] * os.cpu_count() + [2])
    pool, runs = library().threads_start(2, shares, len(shares)), []
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)(lambda _, *run: runs.append(range(*run)))
    library().threads_run(ctypes.c_void_p(pool), work, None, 3000, 1)
    library().threads_stop(pool)
    assert sorted(item for run in runs for item in run) == list(range(3000))
    assert own_share in {run.start // 1000 for run in runs[:2]}


def test_the_system_is_asked_for_each_nodes_pages_and_results_stay_the_same(model, two_sockets, monkeypatch):
    asked = {0: 0, 2: 0}

    def prefer_node(start, nbytes, node):
        asked[node] += nbytes
        return True

    with LLM(model, device="cpu", threads=1) as llm:
        expected = llm.logits(random_tokens(40)).tobytes()
    monkeypatch.setattr(library(), "prefer_node", prefer_node)
    with LLM(model, device="cpu", threads=8) as llm:
        assert llm.logits(random_tokens(40)).tobytes() == expected
    assert asked[0] == pytest.approx(asked[2], rel=0.05)
    assert sum(asked.values()) == pytest.approx(model.stat().st_size, rel=0.05)


def test_linux_takes_the_request_for_a_node():
    pages = mmap.mmap(-1, 4 * PAGE, access=mmap.ACCESS_COPY)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    if not Path("/proc/self/numa_maps").exists() or not library().prefer_node(address + PAGE, PAGE, 0):
        pytest.skip("this kernel has no NUMA, or this process may not use it")
    assert f"{address + PAGE:x} prefer:0" in Path("/proc/self/numa_maps").read_text()


def test_a_refusal_is_reported(model, two_sockets, monkeypatch, caplog):
    monkeypatch.setattr(library(), "prefer_node", lambda *_: False)
    LLM(model, device="cpu", threads=8).close()
    assert "refused to place weights by NUMA node" in caplog.text


def test_threads_meet_five_times_in_each_layer_of_a_decode_step(model, monkeypatch):
    pools, start = [], threads.Threads.__init__
    monkeypatch.setattr(threads.Threads, "__init__", lambda pool, count: pools.append(pool) or start(pool, count))
    with LLM(model, device="cpu", threads=2) as llm:
        before = pools[-1].jobs
        llm.logits([5])
        assert pools[-1].jobs - before == 2 * 5 + 1
