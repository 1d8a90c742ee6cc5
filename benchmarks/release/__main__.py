"""Measures this checkout's decode and prefill over an earlier commit's, to show that a change has slowed nothing."""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.prepare import DEFAULT_WORK, commit_python
from benchmarks.processes import take_turns
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads, host_device

RUNNER = Path(__file__).with_name("run_turns.py")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the smaller the model, the more the core's own time shows
PHASES = ("decode", "prefill")


def one_round(pythons: list[Path | str], device: str, turns: int, number: int) -> list[dict[str, float]]:
    """Start a fresh process of each Python, let them take turns, and return the median rates of each."""
    # With -E, PYTHONPATH cannot make the earlier commit's Python import this checkout.
    rates = take_turns([(python, "-E", RUNNER, MODEL, device) for python in pythons], turns, number)
    return [{phase: statistics.median(turn[phase] for turn in side) for phase in PHASES} for side in rates]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK)
    arguments = parser.parse_args()
    pythons = [sys.executable, commit_python(arguments.work, arguments.commit)]
    rows = []
    for device in ("cpu", "openvino:CPU"):
        rounds = [one_round(pythons, device, arguments.turns, number) for number in range(arguments.rounds)]
        for phase in PHASES:
            ours, theirs = ([sides[side][phase] for sides in rounds] for side in (0, 1))
            ratio = Ratio.of(ours, theirs)
            rates = [f"{statistics.median(each):.1f}" for each in (ours, theirs)]
            rows.append([f"`{device}`", phase, *rates, f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"])
    machine = f"{host_device(priority=0).name}, {default_threads()} threads"
    setting = f"{machine}; {arguments.rounds} rounds of {arguments.turns} turns."
    figures = table(["Device", "Tokens a second", "Now", arguments.commit, "Ratio"], rows)
    publish("performance.md", "release", f"{setting}\n\n{figures}")


main()
