"""Turns the rounds into the tables of docs/experts.md."""

import platform
import statistics
from pathlib import Path
from typing import Any

from benchmarks.experts.measure import IK, LLAMA, MAPPED, PACKED
from benchmarks.peers.measure import OURS
from benchmarks.prepare import PEERS
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads, host_device
from runtime_core.formats import open_checkpoint
from runtime_core.graph import ops
from runtime_core.models import Model, describe_active_weights
from runtime_core_cpu.library import instruction_sets

Result = dict[str, Any]

_RATES = {"decode_after_16": "Decode", "prefill_512": "Prefill, 512 tokens", "batch": "Eight sequences"}
_COSTS = {"first_token_seconds": "Start to first token, s", "peak_megabytes": "Peak memory, MB"}


def write_report(results: dict[str, Result], files: dict[str, Path]) -> None:
    rounds = len(next(iter(results.values()))["rounds"])
    machine = f"{host_device(priority=0).name}, `{next(iter(instruction_sets()))}`, {default_threads()} threads"
    setting = f"{machine}, Python {platform.python_version()}, `{PEERS[LLAMA]}`; {rounds} rounds."
    rates = table(
        ["", "File", PACKED, MAPPED, LLAMA, IK, "Packed over the best peer", "Mapped over the best peer"],
        [_rate(figure, name, result) for figure in _RATES for name, result in results.items()],
    )
    costs = table(
        ["", "File", PACKED, MAPPED, LLAMA],
        [
            [title, name, *(_median(result, each, figure) for each in (PACKED, MAPPED, LLAMA))]
            for figure, title in _COSTS.items()
            for name, result in results.items()
        ],
    )
    limits = table(
        ["File", "MB", "Read for a token, MB", "Bandwidth, GB/s", "Packed decode's share", "Step of 4 over 1"],
        [_limits(name, result, files[name]) for name, result in results.items()],
    )
    divergences = {name: result["divergence"] for name, result in results.items() if "divergence" in result}
    accuracy = table(
        ["File", OURS, LLAMA, "Ratio"],
        [
            [name, f"{kl[OURS]:.5f}", f"{kl[LLAMA]:.5f}", f"{kl[OURS] / kl[LLAMA]:.2f}"]
            for name, kl in divergences.items()
        ],
    )
    sections = {"rates": f"{setting}\n\n{rates}", "costs": costs, "limits": limits, "accuracy": accuracy}
    for name, text in sections.items():
        publish("experts.md", name, text)


def _series(result: Result, contender: str, figure: str) -> list[float]:
    return [each[contender][figure] for each in result["rounds"] if figure in each[contender]]


def _median(result: Result, contender: str, figure: str) -> str:
    if not (series := _series(result, contender, figure)):
        return "-"
    value = statistics.median(series)
    return f"{value:,.{0 if value >= 100 else 1}f}"


def _rate(figure: str, name: str, result: Result) -> list[object]:
    """A row of rates. The best peer is the one with the higher median, among those that have the figure."""
    best = max(filter(None, (_series(result, peer, figure) for peer in (LLAMA, IK))), key=statistics.median)
    medians = [_median(result, contender, figure) for contender in (PACKED, MAPPED, LLAMA, IK)]
    ratios = [Ratio.of(_series(result, ours, figure), best) for ours in (PACKED, MAPPED)]
    return [_RATES[figure], name, *medians, *ratios]


def _limits(name: str, result: Result, file: Path) -> list[object]:
    read = _bytes_read_for_a_token(file)
    bandwidth = _series(result, PACKED, "bandwidth")
    share = Ratio.of([rate * read for rate in _series(result, PACKED, "decode_after_16")], bandwidth)
    step = Ratio.of(_series(result, PACKED, "step_of_4"), _series(result, PACKED, "step_of_1"))
    sizes = [f"{nbytes / 1e6:,.0f}" for nbytes in (file.stat().st_size, read)]
    return [name, *sizes, f"{statistics.median(bandwidth) / 1e9:.1f}", share, step]


def _bytes_read_for_a_token(file: Path) -> int:
    """The active weights, without the embedding table unless the head shares it."""
    checkpoint = open_checkpoint(file)
    graph = Model(checkpoint).graph(checkpoint)
    embedding = graph.find(ops.Embed)[0].table
    is_tied = graph.find(ops.Linear)[-1].weight is embedding
    return describe_active_weights(graph)["active_weight_bytes"] - (0 if is_tied else embedding.nbytes)
