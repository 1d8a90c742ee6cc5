"""Runs real exports of optimum-intel beside OpenVINO GenAI, and writes the figures into the docs."""

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.peers.measure import OURS, Runs
from benchmarks.prepare import DEFAULT_WORK, exported_model
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio

RATES = {"decode_after_16": "Decode, 128 tokens", "prefill_512": "Prefill, 512 tokens", "batch": "Eight sequences"}
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time", "Water boils when", "1, 1, 2, 3, 5,"]

parser = argparse.ArgumentParser(prog="python -m benchmarks.exported", description=__doc__)
parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models and peers are kept")
parser.add_argument("--rounds", type=int, default=4, choices=range(2, 100), metavar="N")
arguments = parser.parse_args()
arguments.work.mkdir(parents=True, exist_ok=True)
runs = Runs(arguments.work, "openvino")
rows = []
differing = []


def outcome(runtime: str, model: Path, task: str, **settings: object):
    return runs.figures(runtime, model, task, **settings)


for weight_format in ("int8", "int4"):
    model = exported_model(arguments.work, weight_format)
    rounds = {OURS: [], "GenAI": []}
    like_ours = {"KV_CACHE_PRECISION": "f16", "INFERENCE_PRECISION_HINT": "f32"}
    texts = [outcome(runtime, model, "texts", prompts=PROMPTS, properties=like_ours) for runtime in rounds]
    differing += [pair for pair in zip(*texts, strict=True) if pair[0] != pair[1]]
    for number in range(arguments.rounds):
        for runtime in sorted(rounds, reverse=number % 2):
            rounds[runtime].append(outcome(runtime, model, "short"))
    for figure, title in RATES.items():
        series = [[each[figure] for each in figures] for figures in rounds.values()]
        rows.append([weight_format, title, *(f"{statistics.median(each):.0f}" for each in series), Ratio.of(*series)])

publish("performance-openvino.md", "exported", table(["Weights", "", OURS, "GenAI", "Over GenAI"], rows))
if differing:
    sys.exit(f"greedy text differs from GenAI's: {differing}")
