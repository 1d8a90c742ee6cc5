"""A check or a timing that fails, crashes or hangs does not hide the rest. The processes are real."""

import os
import signal
import sys
import time
from functools import partial

import pytest

from benchmarks.accelerator import command, timing
from benchmarks.accelerator.conformance import Checker, run_isolated
from benchmarks.accelerator.contenders import Ours
from benchmarks.accelerator.isolation import Isolated, OutOfTime
from benchmarks.accelerator.machine import Machine
from benchmarks.accelerator.plan import make_plan
from benchmarks.accelerator.results import Results, StageResults
from benchmarks.accelerator.targets import targets
from benchmarks.accelerator.traffic import Traffic
from benchmarks.shapes import SHAPES, Shape
from runtime_core.graph import ops
from runtime_core.reference.operations import OPERATIONS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the accelerators' plugins need Linux")

TINY = Shape(layers=1, width=256, heads=2, kv_heads=1, hidden_width=256, vocab_size=320)


def faulty_checker():
    """NumPy with three bad kernels. As on CUDA, after the one that faults every other one fails too."""

    def fault(*_):
        OPERATIONS.update(dict.fromkeys(OPERATIONS, fault))
        raise RuntimeError("an illegal address")

    checker = Checker("numpy", {})
    OPERATIONS[ops.GELU] = fault
    OPERATIONS[ops.Softcap] = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    OPERATIONS[ops.Concat] = lambda *_: time.sleep(600)
    return checker


class FaultyRuntime(Ours):
    def rate(self, case, seed):
        if case.sequences == 2:
            os._exit(3)
        return super().rate(case, seed)


def test_checks_go_on_after_a_fault_a_crash_and_a_hang():
    def new_checker():
        checker = Isolated(faulty_checker, deadline=time.monotonic() + 100, patience=20, warn=print)
        call = checker.call

        def impatient_with_the_hang(method, name):
            checker.start()
            checker.patience = 0.5 if name.endswith("Concat") else 20
            try:
                return call(method, name)
            finally:
                checker.patience = 20

        checker.call = impatient_with_the_hang
        return checker

    names = [f"operation: {name}" for name in ("GELU", "Add", "Softcap", "Concat", "Multiply")]
    fault, after_the_fault, crash, hang, last = run_isolated(names, new_checker, jobs=1)
    assert (after_the_fault.status, last.status) == ("passed", "passed")
    assert "an illegal address" in fault.reason
    assert crash.reason == "the process ended with SIGKILL"
    assert hang.reason.startswith("no answer in 0.5 s")


def test_the_deadline_ends_a_call_and_is_no_failure():
    started = time.monotonic()
    with Isolated(partial(time.sleep, 600), deadline=started + 0.3, patience=30, warn=print) as isolated:
        with pytest.raises(OutOfTime):
            isolated.start()
        assert not isolated.running
    assert time.monotonic() - started < 10


def test_timings_go_on_after_a_crash_and_the_report_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "8B", TINY)
    monkeypatch.setitem(SHAPES, "27B", Shape(layers=4, width=2**20, heads=1, kv_heads=1, hidden_width=2**20))
    monkeypatch.setattr(timing, "Ours", FaultyRuntime)
    sizes = "--prompt-tokens 8 --new-tokens 2 --batch-sizes 1 2 3 --rounds 2 --bandwidth 1"
    arguments = f"--device numpy --models 27B-Q8_0 8B-Q8_0 --checks Softcap {sizes}".split()
    assert command.main([*arguments, "--work", str(tmp_path / "work"), "--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    rows = {cells[1]: cells[2:-1] for line in report.splitlines() if len(cells := f" {line} ".split(" | ")) > 2}
    assert "1 passed, 0 skipped, 0 failed, 0 not run" in report
    assert "**8B-Q8_0, runtime-core, Batch of 2**: the process ended with status 3" in report
    assert rows["Batch of 2"] == ["failed", "0"]
    assert rows["Batch of 3"][1] == "2"
    assert "of the bandwidth" in rows["Decode"][0]
    assert "- 27B-Q8_0, runtime-core: it takes " in report
    assert rows["Decode, 8B-F16"][1] == "not measured"
    assert list((tmp_path / "work").iterdir()) == []


def test_targets_are_judged_by_their_figures(tmp_path):
    settings = command.parse(["--device", "cuda", "--report", str(tmp_path / "report.md")])
    machine = Machine(
        device="cuda:0", name="", free_bytes=0, bandwidth=1000, options=frozenset(), driver="", versions={}
    )
    results = Results(settings, machine, {}, list(map(StageResults, make_plan(settings, machine.options))))
    exceptions = {
        ("8B-Q4_0", "Batch of 33"): [16, 16.1, 16],
        ("8B-Q4_K_M", "Batch of 65"): [60, 68, 62],
        ("8B-F16", "Prefill of 4,096"): [0.9, 0.9, 0.91],
    }
    for found in results.stages[:5]:
        found.traffic = Traffic(stored=0, fixed=750, caches=[])
        for index, (contender, cases) in enumerate(found.stage.cases.items()):
            for case in cases:
                usual = [case.sequences * (0.94 if "draft" in case.name and index else 1)] * 3
                found.rates[contender, case] = usual if index else exceptions.get((found.stage.title, case.name), usual)
    judged = [(figure.partition(":")[0], verdict) for _, _, figure, verdict in targets(results)]
    assert judged[:4] == [("75.0%", "missed"), *[("75.0%", "met")] * 3]
    assert judged[4:8] == [
        *[("never falls", "met")] * 2,
        ("falls from 32 to 33", "missed"),
        ("falls from 64 to 65", "unclear"),
    ]
    assert [(figure[:4], verdict) for figure, verdict in judged[8:]] == [("0.90", "missed"), ("1.06", "met")]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("--models 8B-Q5", "as in 8B-F16"), ("--checks zebra", "no check has"), ("--minutes 0", "not a positive")],
)
def test_a_wrong_argument_is_refused_at_once(arguments, complaint, capsys):
    with pytest.raises(SystemExit):
        command.parse(["--device", "numpy", *arguments.split()])
    assert complaint in capsys.readouterr().err
