import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

from runtime_core import OptionError
from runtime_core.backend import DiskCache
from runtime_core.graph import Graph, graph_digest, ops
from runtime_core.testing.tiny import random_weight
from tests.support.processes import python


def put(cache, name, content):
    def write(folder):
        (folder / "new").write_bytes(content)
        return folder / "new"

    return cache.store(cache.key("test", name), len(content), write)


def get(cache, name):
    entry = cache.fetch(cache.key("test", name))
    return entry and entry[:]


def test_the_least_recently_used_leave_first_and_stay_readable(empty_cache):
    empty_cache.max_bytes = 250
    for name in "ab":
        put(empty_cache, name, name.encode() * 100)
    held = empty_cache.fetch(empty_cache.key("test", "b"))
    for path in empty_cache.entries():
        os.utime(path, (1, 1))
    assert get(empty_cache, "a")
    assert put(empty_cache, "c", b"c" * 100)
    assert not put(empty_cache, "d", b"d" * 251)
    assert [get(empty_cache, name) for name in "abcd"] == [b"a" * 100, None, b"c" * 100, None]
    assert held[:] == b"b" * 100
    empty_cache.max_bytes = 150
    empty_cache.trim()
    assert len(empty_cache.entries()) == 1


@pytest.mark.parametrize("damage", [b"", b"conten", b"contant", b"content and more"])
def test_a_damaged_entry_is_dropped(damage, empty_cache):
    put(empty_cache, "a", b"content")
    next(iter(empty_cache.entries())).write_bytes(damage)
    assert (get(empty_cache, "a"), empty_cache.entries()) == (None, {})


def test_a_kill_in_mid_write_leaves_nothing(empty_cache):
    script = """
import os
from runtime_core.backend import DiskCache

def write(folder):
    (folder / "new").write_bytes(b"half")
    os.kill(os.getpid(), 9)

DiskCache().store(DiskCache.key("test", "a"), 9, write)
"""
    python("-c", script, status=-9)
    assert get(empty_cache, "a") is None
    assert put(empty_cache, "a", b"whole")
    assert [path.read_bytes() for path in empty_cache.folder.rglob("*") if path.name != "lock"] == [b"whole"]


def test_processes_at_once_see_only_whole_entries_within_the_bound(empty_cache, monkeypatch):
    script = """
import random
from runtime_core.backend import DiskCache

cache, found = DiskCache(), 0
for number in random.Random(0).choices(range(6), k=150):
    key, content = cache.key("test", number), bytes([number]) * 100_000
    entry = cache.fetch(key)
    found += entry is not None
    assert entry is None or entry[:] == content
    cache.store(key, len(content), lambda folder: (folder / "new").write_bytes(content) and folder / "new")
assert found
"""
    monkeypatch.setenv("RUNTIME_CORE_CACHE_BYTES", "350000")
    processes = [subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) for _ in range(3)]
    assert [(process.communicate(timeout=60)[1], process.returncode) for process in processes] == [(b"", 0)] * 3
    assert len(empty_cache.entries()) == 3


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RUNTIME_CORE_CACHE_DIR", str(tmp_path / "file"))
    assert (put(DiskCache(), "a", b"content"), get(DiskCache(), "a")) == (False, None)
    assert "set RUNTIME_CORE_CACHE_DIR" in caplog.text


def test_clearing_leaves_other_files_alone(empty_cache):
    put(empty_cache, "a", b"content")
    (empty_cache.folder / "notes.txt").touch()
    empty_cache.clear()
    assert (empty_cache.entries(), (empty_cache.folder / "notes.txt").exists()) == ({}, True)


def test_an_illegal_bound(monkeypatch):
    monkeypatch.setenv("RUNTIME_CORE_CACHE_BYTES", "plenty")
    with pytest.raises(OptionError, match="RUNTIME_CORE_CACHE_BYTES is 'plenty'"):
        DiskCache()


def test_a_digest_tells_lookalikes_apart():
    table, frequencies = random_weight("table", 64, 4096), np.ones(2048, np.float32)

    def digest(table=table, frequencies=frequencies, factor=2.0, last=ops.SiLU, output="y"):
        rotated = ops.RoPE(name="rope", x=ops.Embed(name="x", table=table), frequencies=frequencies)
        return graph_digest(Graph({output: last(name="y", x=ops.Scale(name="s", x=rotated, factor=factor))}))

    one_bit, one_frequency = bytearray(table.storage), frequencies.copy()
    one_bit[100_001] ^= 1
    one_frequency[1000] = np.nextafter(np.float32(1), 2)
    digests = [
        digest(),
        digest(table=dataclasses.replace(table, storage=bytes(one_bit))),
        digest(table=dataclasses.replace(table, row_order=np.arange(64)[::-1])),
        digest(frequencies=one_frequency),
        digest(factor=2.0000001),
        digest(last=ops.GELU),
        digest(output="z"),
    ]
    assert len(set(digests)) == len(digests)
    assert digest(table=dataclasses.replace(table, storage=b"moved" + table.storage, offset=5)) == digests[0]
