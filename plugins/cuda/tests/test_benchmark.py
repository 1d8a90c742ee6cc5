"""The benchmark runs through on the stand-in, so that it works on a first GPU. Its times mean nothing here."""

import dataclasses
import re
import runpy
import sys

import pytest

from benchmarks.accelerator import command, isolation
from benchmarks.accelerator.contenders import Ours
from benchmarks.shapes import SHAPES, Shape

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

TINY = Shape(layers=1, width=128, heads=2, kv_heads=1, head_size=32, hidden_width=128, vocab_size=128)
SMALL = ["--checks", "Softcap", "--prompt-tokens", "12", "--new-tokens", "8", "--batch-sizes", "1", "2", "--jobs", "1"]


class InThisProcess:
    """In place of a child process, which would not have the stand-in."""

    held = None

    def ask(self, method, arguments, seconds):
        if method:
            return getattr(self.held, method)(*arguments), []
        self.held = arguments[0]()
        return None, []

    def kill(self):
        if isinstance(self.held, Ours):
            self.held._llm.close()


@pytest.fixture
def report(machine, tmp_path, monkeypatch):
    machine.cards[0].capacity = 2**33  # the graph cache gets a share of it
    monkeypatch.setattr(isolation, "Child", InThisProcess)
    monkeypatch.setattr("benchmarks.accelerator.peer.torch_device", lambda device: "cpu")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "build/accelerator.md"


def test_random_weights(report, monkeypatch):
    monkeypatch.setitem(SHAPES, "8B", TINY)
    monkeypatch.setitem(SHAPES, "1.7B", dataclasses.replace(TINY, tied=True))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # compiling takes a minute
    assert command.main(["--device", "cuda", "--models", "1.7B-F16", "8B-F16", "--rounds", "2", *SMALL]) == 0
    text = report.read_text()
    assert "1 passed" in text
    assert "## Not measured" not in text
    assert re.search(r"Decode, 8B-F16 \| 85% of the bandwidth \| [\d.]+% \|", text)
    assert re.search(r"over one graph, 8B-F16 with a draft \| 1.05 \| [\d.]+ \([\d.]+ to ", text)
    compiles = {name: int(count) for name, count in re.findall(r"Counters of (.*): \d+ hits and (\d+) compiles", text)}
    assert compiles["graphs off"] == 0 < compiles["shape-keyed graphs"] < compiles["one graph"]
    assert re.search(r"[1-9]\d* of \d+ guesses accepted", text)


def test_a_real_model_through_the_released_command(report, tiny, monkeypatch):
    main = command.main
    monkeypatch.setattr(command, "main", lambda arguments: main([*arguments, *SMALL]))
    monkeypatch.setattr("benchmarks.accelerator.accuracy._TOKENS", 24)
    monkeypatch.setattr(sys, "argv", ["cuda", str(tiny), "--rounds", "2"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("benchmarks.cuda", run_name="__main__")
    text, _, accuracy = report.read_text().partition("## KL divergence")
    assert "| Over graphs off |" in text
    assert "| Over transformers |" in text
    assert [0 <= float(value) < 1e-4 for value in re.findall(r": (\S+)", accuracy)] == [True, True]
