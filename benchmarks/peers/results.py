"""Reads the figures of the rounds."""

import math
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.peers.fork import in_best_setting
from benchmarks.peers.measure import OURS, RUNTIMES

Result = dict[str, Any]  # of one file: "short" and "long" list each round's figures by runtime
Results = dict[str, Result]

RATES = {"decode_after_16": "Decode", "prefill_512": "Prefill, 512 tokens", "batch": "Eight sequences"}


def series(result: Result, figure: str, runtime: str = OURS) -> list[float]:
    rounds = result["short"] + result["long"]
    return in_best_setting([each[runtime][figure] for each in rounds if figure in each.get(runtime, ())])


def median(result: Result, figure: str, runtime: str = OURS) -> float:
    return statistics.median(series(result, figure, runtime) or [math.nan])


def runtimes_in(results: Results) -> list[str]:
    """The runtimes that were measured on any file, ours first."""
    return [each for each in RUNTIMES if any(series(result, "prefill_512", each) for result in results.values())]


def best_peer(result: Result, figure: str, best: Callable[..., list[float]]) -> list[float]:
    """The series of the peer whose median `best` picks, which is empty if no peer has the figure."""
    return best(
        filter(None, (series(result, figure, peer) for peer in RUNTIMES[1:])), key=statistics.median, default=[]
    )


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.{0 if value >= 100 else 1 if value >= 2 else 2}f}"
