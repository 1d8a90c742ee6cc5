"""Measures runtime-core beside llama.cpp and OpenVINO GenAI, and writes the figures into the docs."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.peers.measure import Runs
from benchmarks.peers.report import PAGES, write_report, write_summary
from benchmarks.prepare import DEFAULT_WORK, model_file

MODELS = [f"{size}-{kind}" for size in ("360M", "1.7B") for kind in ("Q8_0", "Q4_K_M", "Q4_0")]

parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models, peers and raw results are kept")
parser.add_argument("--models", nargs="+", default=MODELS)
parser.add_argument("--device", default="cpu", choices=PAGES)
parser.add_argument("--rounds", type=int, default=6, choices=range(2, 100), metavar="N")
parser.add_argument("--long-rounds", type=int, default=3, choices=range(1, 100), metavar="N", help="of 4,096 tokens")
parser.add_argument("--resume", action="store_true", help="keep the rounds that an earlier run finished")
parser.add_argument(
    "--second-cpu", action="store_true", help="no long prompts; write only the summary for a second CPU"
)
arguments = parser.parse_args()
if arguments.second_cpu and arguments.device != "cpu":
    parser.error("--second-cpu is for the device cpu; leave one of them out")

arguments.work.mkdir(parents=True, exist_ok=True)
runs = Runs(arguments.work, arguments.device)
raw = arguments.work / f"results-{arguments.device}.json"
files = {name: model_file(arguments.work, name) for name in arguments.models}
kept = json.loads(raw.read_text()) if arguments.resume and raw.exists() else {}
results = {name: kept.get(name, {"short": [], "long": []}) for name in files}

for task, rounds in (("short", arguments.rounds), ("long", 0 if arguments.second_cpu else arguments.long_rounds)):
    for number in range(rounds):
        for name, file in files.items():
            if len(results[name][task]) == number:
                print(f"{name}: {task} round {number + 1} of {rounds}", file=sys.stderr)
                results[name][task].append(runs.round(file, task, number))
                raw.write_text(json.dumps(kept | results))
for name, file in files.items():
    if "divergence" not in results[name]:
        results[name]["divergence"] = runs.divergence(file)
        raw.write_text(json.dumps(kept | results))
if arguments.second_cpu:
    write_summary(results, runs.setting())
else:
    write_report(results, runs.setting(), arguments.device)
