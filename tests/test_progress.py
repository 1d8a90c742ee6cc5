"""A slow load shows how far it has come."""

import io
import logging
import re
import threading

import pytest

from runtime_core import LLM, inspect
from runtime_core.backend import progress
from runtime_core.errors import format_bytes
from tests.support.families import MIXTURES
from tests.support.tiny import save_tiny


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)


def test_the_log_counts_nearly_every_byte_once(slow, backend, tmp_path, caplog):
    model = save_tiny(tmp_path, **MIXTURES["Mixtral"], tie_word_embeddings=True)
    with caplog.at_level(logging.INFO, "runtime_core"):
        LLM(model, device=backend).close()
    total = inspect(model)["weight_bytes"]
    done = [float(size) for size in re.findall(rf"loaded ([\d.]+) KiB of {format_bytes(total)}", caplog.text)]
    assert done == sorted(done)
    assert len(done) > 30
    assert 0.99 * total < 1024 * done[-1] < 1.001 * total


def test_a_terminal_gets_a_bar(slow, tiny, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    threads = set(threading.enumerate())
    LLM(tiny, device="numpy").close()
    assert set(threading.enumerate()) <= threads
    assert re.search(r"Loading: +\d+%", terminal.getvalue())


def test_a_quick_load_shows_nothing(tiny, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    LLM(tiny, device="numpy").close()
    assert terminal.getvalue() == ""
