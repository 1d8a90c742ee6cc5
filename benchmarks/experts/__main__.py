"""Measures mixtures of experts beside llama.cpp and ik_llama.cpp, and writes the figures into the docs."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.experts.measure import Contenders
from benchmarks.experts.random_model import random_model
from benchmarks.experts.report import write_report
from benchmarks.prepare import DEFAULT_WORK, model_file, model_folder
from tests.support.reference import load_with_weights_of

parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
parser.add_argument("llama_bench", type=Path, help="ik_llama.cpp's llama-bench, built for this machine")
parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models, peers and raw results are kept")
parser.add_argument("--rounds", type=int, default=6, choices=range(2, 100), metavar="N")
parser.add_argument("--resume", action="store_true", help="keep the rounds that an earlier run finished")
arguments = parser.parse_args()
if not arguments.llama_bench.is_file():
    parser.error(f"{arguments.llama_bench} is not a file")

work = arguments.work
work.mkdir(parents=True, exist_ok=True)
real = {name: model_file(work, name) for name in ("Granite-Q8_0", "Granite-Q4_K_M")}
files = real | {"Random-Q4_K": random_model(work / "Random-Q4_K.gguf", vocabulary_of=real["Granite-Q8_0"])}
contenders = Contenders(work, arguments.llama_bench)
raw = work / "results-experts.json"
results = json.loads(raw.read_text()) if arguments.resume and raw.exists() else {name: {"rounds": []} for name in files}

for number in range(arguments.rounds):
    for name, file in files.items():
        if len(results[name]["rounds"]) == number:
            print(f"{name}: round {number + 1} of {arguments.rounds}", file=sys.stderr)
            results[name]["rounds"].append(contenders.round(file, number))
            raw.write_text(json.dumps(results))
for name, file in real.items():
    if "divergence" not in results[name]:
        reference = load_with_weights_of(model_folder("Granite"), file)
        results[name]["divergence"] = contenders.runs.divergence(file, reference)
        raw.write_text(json.dumps(results))
write_report(results, files)
