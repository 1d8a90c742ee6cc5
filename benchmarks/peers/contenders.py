"""Measures our `cpu` backend beside llama.cpp and its fork ik_llama.cpp, in rounds of fresh processes."""

import argparse
import json
import platform
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers.fork import IK, in_best_setting, short_task
from benchmarks.peers.measure import OURS, Runs, fill_page_cache
from benchmarks.prepare import DEFAULT_WORK, PEERS
from runtime_core.backend.host import default_threads, host_device
from runtime_core_cpu.library import instruction_sets

Figures = dict[str, float]
Result = dict[str, Any]  # of one file: "rounds" lists the figures by contender

LLAMA = "llama.cpp"
COSTS = {"first_token_seconds": "Start to first token, s", "peak_megabytes": "Peak memory, MB"}


def parse_arguments(program: str, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{program}", description=description)
    parser.add_argument("llama_bench", type=Path, help="ik_llama.cpp's llama-bench, built for this machine")
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models, peers and raw results are kept")
    parser.add_argument("--rounds", type=int, default=6, choices=range(2, 100), metavar="N")
    parser.add_argument("--resume", action="store_true", help="keep the rounds that an earlier run finished")
    arguments = parser.parse_args()
    if not arguments.llama_bench.is_file():
        parser.error(f"{arguments.llama_bench} is not a file")
    arguments.work.mkdir(parents=True, exist_ok=True)
    return arguments


class Contenders:
    """`ours` has the job for each of our own contenders: the runner's task, and the keywords of `LLM`."""

    def __init__(self, arguments: argparse.Namespace, name: str, ours: Mapping[str, Mapping[str, Any]]) -> None:
        self.runs = Runs(arguments.work, "cpu")
        self._rounds = arguments.rounds
        self._raw = arguments.work / f"results-{name}.json"
        resumes = arguments.resume and self._raw.exists()
        self.results: dict[str, Result] = json.loads(self._raw.read_text()) if resumes else {}
        self._measures: dict[str, Callable[[Path], Figures]] = {
            **{contender: partial(self._workload, OURS, **job) for contender, job in ours.items()},
            LLAMA: partial(self._workload, LLAMA),
            IK: partial(short_task, arguments.llama_bench),
        }

    def measure(self, files: Mapping[str, Path]) -> None:
        """Add the rounds that `results` lacks."""
        for number in range(self._rounds):
            for name, file in files.items():
                rounds = self.results.setdefault(name, {"rounds": []})["rounds"]
                if len(rounds) == number:
                    print(f"{name}: round {number + 1} of {self._rounds}", file=sys.stderr)
                    rounds.append(self._round(file, number))
                    self.save()

    def save(self) -> None:
        self._raw.write_text(json.dumps(self.results))

    def _round(self, model: Path, number: int) -> dict[str, Figures]:
        """Return the figures by contender. The order rotates from round to round."""
        fill_page_cache(model)
        names = list(self._measures)
        first = number % len(names)
        return {name: self._measures[name](model) for name in names[first:] + names[:first]}

    def _workload(self, runtime: str, model: Path, task: str = "short", **job: object) -> Figures:
        figures = self.runs.figures(runtime, model, task, **job)
        return figures | ({"bandwidth": self.runs.bandwidth()} if runtime == OURS else {})


def setting(results: Mapping[str, Result]) -> str:
    rounds = len(next(iter(results.values()))["rounds"])
    machine = f"{host_device(priority=0).name}, `{next(iter(instruction_sets()))}`, {default_threads()} threads"
    return f"{machine}, Python {platform.python_version()}, `{PEERS[LLAMA]}`; {rounds} rounds."


def series(result: Result, contender: str, figure: str) -> list[float]:
    return in_best_setting([each[contender][figure] for each in result["rounds"] if figure in each[contender]])


def median(result: Result, contender: str, figure: str) -> str:
    if not (values := series(result, contender, figure)):
        return "-"
    value = statistics.median(values)
    return f"{value:,.{0 if value >= 100 else 1}f}"


def best_peer(result: Result, figure: str) -> list[float]:
    """The series of the peer with the higher median, among those that have the figure."""
    return max(filter(None, (series(result, peer, figure) for peer in (LLAMA, IK))), key=statistics.median)
