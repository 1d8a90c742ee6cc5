"""Measures runtime-core beside llama.cpp, ik_llama.cpp and OpenVINO GenAI, and writes the figures into the docs."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.peers.fork import IK
from benchmarks.peers.measure import RUNTIMES, Runs
from benchmarks.peers.report import PAGES, write_report, write_summary
from benchmarks.prepare import DEFAULT_WORK, LONG_MODELS, REAL_MODELS, model_file

parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models, peers and raw results are kept")
parser.add_argument("--llama-bench", type=Path, help="ik_llama.cpp's, built for this machine")
parser.add_argument("--peers", nargs="+", choices=RUNTIMES[1:], help="by default, all that are at hand")
parser.add_argument("--models", nargs="+", default=[*REAL_MODELS, "Random-IQ2_XS", "Random-IQ3_S"])
parser.add_argument("--long-models", nargs="*", default=LONG_MODELS, help="those given a long prompt")
parser.add_argument("--device", default="cpu", choices=PAGES)
parser.add_argument("--rounds", type=int, default=6, choices=range(2, 100), metavar="N")
parser.add_argument("--long-rounds", type=int, default=3, choices=range(100), metavar="N")
parser.add_argument("--resume", action="store_true", help="keep the rounds that an earlier run finished")
parser.add_argument("--cpu", help="this CPU's name, such as 'Zen 5', for its row in the page's table of CPUs")
parser.add_argument("--summary", action="store_true", help="write only that row")
arguments = parser.parse_args()
peers = arguments.peers or [peer for peer in RUNTIMES[1:] if peer != IK or arguments.llama_bench]
if IK in peers and not (arguments.llama_bench and arguments.llama_bench.is_file()):
    parser.error(f"{IK} needs the path of its program, as --llama-bench")
if arguments.summary and not arguments.cpu:
    parser.error("--summary needs --cpu")
if arguments.cpu and arguments.device != "cpu":
    parser.error("only the device cpu has a table of CPUs")

arguments.work.mkdir(parents=True, exist_ok=True)
runs = Runs(arguments.work, arguments.device, peers, arguments.llama_bench)
raw = arguments.work / f"results-{arguments.device}.json"
files = {name: model_file(arguments.work, name) for name in arguments.models}
long_files = {name: file for name, file in files.items() if name in arguments.long_models and not arguments.summary}
kept = json.loads(raw.read_text()) if arguments.resume and raw.exists() else {}
results = {name: kept.get(name, {"short": [], "long": []}) for name in files}

for task, rounds, chosen in (("short", arguments.rounds, files), ("long", arguments.long_rounds, long_files)):
    for number in range(rounds):
        for name, file in chosen.items():
            if len(results[name][task]) == number:
                print(f"{name}: {task} round {number + 1} of {rounds}", file=sys.stderr)
                results[name][task].append(runs.round(file, task, number))
                raw.write_text(json.dumps(kept | results))
for name, file in files.items():
    if "divergence" not in results[name] and not name.startswith("Random") and "llama.cpp" in peers:
        results[name]["divergence"] = runs.divergence(file, kv_types=arguments.device == "cpu" and name in long_files)
        raw.write_text(json.dumps(kept | results))
if arguments.cpu:
    write_summary(results, arguments.cpu)
if not arguments.summary:
    write_report(results, files, runs.setting(), arguments.device)
