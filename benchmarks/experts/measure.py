"""Runs a round: each contender once, in a fresh process."""

import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.peers.measure import OURS, Runs, fill_page_cache
from runtime_core.backend.host import default_threads

Figures = dict[str, float]

PACKED, MAPPED, LLAMA, IK = "Packed", "Mapped", "llama.cpp", "ik_llama.cpp"
# The fork's fastest settings differ between prefill and decode, so each figure is the best of these.
_IK_SETTINGS = (["-rtr", "0"], ["-rtr", "1"], ["-rtr", "1", "-fa", "0"])


class Contenders:
    def __init__(self, work: Path, llama_bench: Path) -> None:
        self.runs = Runs(work, "cpu")
        self._llama_bench = llama_bench
        self._measures: dict[str, Callable[[Path], Figures]] = {
            PACKED: partial(self._workload, OURS, settings={"backend_options": {"experts": "packed"}}),
            MAPPED: partial(self._workload, OURS, settings={"backend_options": {"experts": "mapped"}}),
            LLAMA: partial(self._workload, LLAMA),
            IK: self._fork,
        }

    def round(self, model: Path, number: int) -> dict[str, Figures]:
        """Return the figures by contender. The order rotates from round to round."""
        fill_page_cache(model)
        names = list(self._measures)
        first = number % len(names)
        return {name: self._measures[name](model) for name in names[first:] + names[:first]}

    def _workload(self, runtime: str, model: Path, **job: object) -> Figures:
        figures = json.loads(self.runs.run(runtime, model, "short", **job).splitlines()[-1])
        return figures | ({"bandwidth": self.runs.bandwidth()} if runtime == OURS else {})

    def _fork(self, model: Path) -> Figures:
        command = [self._llama_bench, "-m", model, "-t", str(default_threads()), "-p", "512", "-n", "128", "-r", "1"]
        rates = []
        for settings in _IK_SETTINGS:
            output = subprocess.run([*command, "-o", "json", *settings], capture_output=True, text=True, check=True)
            prefill, decode = json.loads(output.stdout[output.stdout.index("[") :])
            rates.append((prefill["avg_ts"], decode["avg_ts"]))
        return dict(zip(("prefill_512", "decode_after_16"), map(max, zip(*rates, strict=True)), strict=True))
