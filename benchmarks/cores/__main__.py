"""Measures what can be known of many cores on a few, and writes the figures into the docs."""

import argparse
import statistics
from pathlib import Path

from benchmarks.cores.simulation import efficiency
from benchmarks.peers.measure import OURS, Runs, fill_page_cache
from benchmarks.prepare import DEFAULT_WORK, model_file
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads

# The speeds of each CPU's cores.
CPUS = {
    "16 equal cores": [1.0] * 16,
    "6 fast cores, and 8 at half their speed": [1.0] * 6 + [0.5] * 8,
    "4 fast cores, and 4 at a quarter": [1.0] * 4 + [0.25] * 4,
    "31 cores, and one at a quarter": [1.0] * 31 + [0.25],
}

parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models are kept")
parser.add_argument("--rounds", type=int, default=8, choices=range(2, 100), metavar="N")
arguments = parser.parse_args()
arguments.work.mkdir(parents=True, exist_ok=True)

model = model_file(arguments.work, "360M-Q4_0")
fill_page_cache(model)
runs = Runs(arguments.work, "cpu")
cores = default_threads()
figures = {cores: [], 4 * cores: []}
for number in range(arguments.rounds):
    for threads in sorted(figures, reverse=bool(number % 2)):
        figures[threads].append(runs.figures(OURS, model, "short", threads=threads))
rows = []
for figure, title in {"decode_after_16": "Decode", "prefill_512": "Prefill", "batch": "Eight sequences"}.items():
    few, many = ([each[figure] for each in rounds] for rounds in figures.values())
    rows.append([title, *(f"{statistics.median(rates):,.0f}" for rates in (few, many)), Ratio.of(many, few)])
publish("cores.md", "oversubscribed", table(["Tokens a second", *(f"{n} threads" for n in figures), "Ratio"], rows))

rows = [
    [name, f"{efficiency(speeds):.2f}", f"{min(speeds) / statistics.mean(speeds):.2f}"] for name, speeds in CPUS.items()
]
publish("cores.md", "simulated", table(["Simulated CPU", "Our pool", "Equal shares"], rows))
