"""Measures what is too close to call from whole runs: decode beside the bandwidth, and `openvino` beside GenAI."""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.peers.measure import DEPTHS, OURS, Runs, fill_page_cache
from benchmarks.peers.results import number
from benchmarks.prepare import DEFAULT_WORK, LONG_MODELS, REAL_MODELS, model_file
from benchmarks.processes import take_turns
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio

Turns = list[dict[str, float]]


def in_turns(commands: Sequence[Sequence[object]], rounds: int, turns: int) -> list[Turns]:
    """Each program's answers in all the rounds."""
    found = [take_turns(commands, turns, index) for index in range(rounds)]
    return [[turn for each in found for turn in each[side]] for side in range(len(commands))]


def figures(turns: Turns, name: str) -> list[float]:
    return [turn[name] for turn in turns]


def beside_bandwidth(work: Path, rounds: int, turns: int) -> Iterator[list[object]]:
    """These models tie their embeddings, so a decode step reads the whole file, and its KV."""
    runs = Runs(work, "cpu")
    cases = [(name, 16, ["q16"], rounds) for name in REAL_MODELS]
    cases += [(name, DEPTHS["cpu"], ["q16", "q8_0"], 1) for name in LONG_MODELS]  # these take minutes to start
    for name, depth, kv_types, its_rounds in cases:
        fill_page_cache(file := model_file(work, name))
        ours = [runs.command(OURS, file, "turns", depth=depth, steps=8, settings={"kv_type": kv}) for kv in kv_types]
        probe, *sides = in_turns([runs.limit_command("bandwidth"), *ours], its_rounds, turns * rounds // its_rounds)
        bandwidth = figures(probe, "bandwidth")
        for kv_type, side in zip(kv_types, sides, strict=True):
            read = [turn["decode"] * (file.stat().st_size + turn["kv_bytes"]) for turn in side]
            rates = [number(statistics.median(each) / 1e9) for each in (read, bandwidth)]
            yield [name, f"{depth:,}", f"`{kv_type}`", *rates, Ratio.of(read, bandwidth)]


def beside_genai(work: Path, rounds: int, turns: int) -> Iterator[list[object]]:
    runs = Runs(work, "openvino")
    for name in LONG_MODELS:
        fill_page_cache(file := model_file(work, name))
        job = {"prompt": 512, "steps": 8}
        precisions = [{"backend_options": {"cpu_precision": each}} for each in ("f32", "bf16")]
        ours = [runs.command(OURS, file, "turns", **job, settings=each) for each in precisions]
        *sides, theirs = in_turns([*ours, runs.command("GenAI", file, "turns", **job)], rounds, turns)
        for phase in ("prefill", "decode"):
            ratios = [Ratio.of(figures(side, phase), figures(theirs, phase)) for side in sides]
            yield [name, phase, number(statistics.median(figures(theirs, phase))), *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.turns", description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models and peers are kept")
    parser.add_argument("--device", default="cpu", choices=DEPTHS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--turns", type=int, default=15, help="in each round")
    arguments = parser.parse_args()
    counts = arguments.work, arguments.rounds, arguments.turns
    if arguments.device == "cpu":
        titles = ["File", "Depth", "KV type", "Decode reads, GB/s", "Bandwidth, GB/s", "Share"]
        publish("performance.md", "bandwidth", table(titles, beside_bandwidth(*counts)))
    else:
        titles = ["File", "Phase", "GenAI, tokens a second", "Ours over GenAI", "With `cpu_precision=bf16`"]
        publish("performance-openvino.md", "turns", table(titles, beside_genai(*counts)))


main()
