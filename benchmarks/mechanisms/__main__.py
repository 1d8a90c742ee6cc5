"""Measures the core's mechanisms, and writes the tables of docs/caches.md and docs/memory.md."""

import argparse

from benchmarks.mechanisms import eviction, pools, soak

BENCHMARKS = {"eviction": eviction.main, "pools": pools.main, "soak": soak.main}

parser = argparse.ArgumentParser(prog="python -m benchmarks.mechanisms", description=__doc__)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
for name in parser.parse_args().only:
    BENCHMARKS[name]()
