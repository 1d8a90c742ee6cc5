"""Measures cut-down shapes of the latest families beside llama.cpp, and writes the figures into the docs."""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.families.shapes import SHAPES
from benchmarks.peers.contenders import LLAMA
from benchmarks.peers.measure import OURS, Runs, fill_page_cache
from benchmarks.peers.results import number
from benchmarks.prepare import DEFAULT_WORK, add_vocabulary, model_file
from benchmarks.processes import take_turns
from benchmarks.publish import publish, publish_row
from benchmarks.random_model import write_random_model
from benchmarks.ratios import Ratio

PAGE = "performance-families.md"
WORKLOAD = {"prompt": 256, "steps": 24}
EXPERTS = ("packed", "mapped")  # a real model of these families is large enough for the second


def random_model(work: Path, name: str) -> Path:
    """Return the file, first writing it if need be."""
    shape, path = SHAPES[name], work / f"{name}.gguf"
    if not path.exists():
        print(f"making {path.name}", file=sys.stderr)
        source, unfinished = model_file(work, "135M-F16"), path.with_suffix(".part")
        write_random_model(unfinished, shape, shape.file_type, lambda writer: add_vocabulary(writer, source))
        unfinished.rename(path)
    return path


def in_each_setting(name: str) -> dict[str, dict[str, object]]:
    """The keywords of `LLM` for each of a shape's rows in the tables."""
    if "expert_count" not in SHAPES[name].settings:
        return {name: {}}
    return {f"{name}, {kept}": {"backend_options": {"experts": kept}} for kept in reversed(EXPERTS)}


def publish_speeds(runs: Runs, name: str, file: Path, rounds: int, turns: int) -> None:
    ours = in_each_setting(name)
    commands = [runs.command(OURS, file, "turns", **WORKLOAD, settings=settings) for settings in ours.values()]
    commands.append(runs.command(LLAMA, file, "turns", **WORKLOAD))
    found = [take_turns(commands, turns, index) for index in range(rounds)]
    for side, title in enumerate(ours):
        row = [title]
        for phase in ("prefill", "decode"):
            both = [[turn[phase] for answers in found for turn in answers[each]] for each in (side, -1)]
            row += [*(number(statistics.median(rates)) for rates in both), str(Ratio.of(*both))]
        publish_row(PAGE, "speed", row)


def publish_memory(runs: Runs, name: str, file: Path) -> None:
    megabytes = file.stat().st_size / 1e6
    for title, settings in in_each_setting(name).items():
        peak = runs.figures(OURS, file, "short", settings=settings)["peak_megabytes"]
        publish_row(PAGE, "memory", [title, *(f"{value:,.0f}" for value in (megabytes, peak, 1.1 * megabytes + 300))])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models and peers are kept")
    parser.add_argument("--only", nargs="+", default=list(SHAPES), choices=SHAPES, help="the shapes to measure")
    parser.add_argument("--rounds", type=int, default=2, choices=range(2, 100), metavar="N", help="of fresh processes")
    parser.add_argument("--turns", type=int, default=5, choices=range(2, 100), metavar="N", help="in each round")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    runs = Runs(arguments.work, "cpu", [LLAMA])
    for name in reversed(arguments.only):  # each row goes to the top of its table
        fill_page_cache(file := random_model(arguments.work, name))
        publish_speeds(runs, name, file, arguments.rounds, arguments.turns)
        if SHAPES[name].architecture == "gpt-oss":
            publish_memory(runs, name, file)
    publish(PAGE, "setting", f"{runs.setting()} {arguments.rounds} rounds of {arguments.turns} turns.")


if __name__ == "__main__":
    main()
