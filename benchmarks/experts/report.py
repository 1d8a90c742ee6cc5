"""Turns the rounds into the tables of docs/experts.md."""

import statistics
from pathlib import Path

from benchmarks.peers.contenders import COSTS, LLAMA, Result, best_peer, median, series, setting
from benchmarks.peers.fork import IK
from benchmarks.peers.measure import OURS
from benchmarks.peers.results import RATES
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.formats import open_checkpoint
from runtime_core.graph import ops
from runtime_core.models import Model, describe_active_weights

PACKED, MAPPED = "Packed", "Mapped"


def write_report(results: dict[str, Result], files: dict[str, Path]) -> None:
    rates = table(
        ["", "File", PACKED, MAPPED, LLAMA, IK, "Packed over the best peer", "Mapped over the best peer"],
        [_rate(figure, name, result) for figure in RATES for name, result in results.items()],
    )
    costs = table(
        ["", "File", PACKED, MAPPED, LLAMA],
        [
            [title, name, *(median(result, each, figure) for each in (PACKED, MAPPED, LLAMA))]
            for figure, title in COSTS.items()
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
    sections = {"rates": f"{setting(results)}\n\n{rates}", "costs": costs, "limits": limits, "accuracy": accuracy}
    for name, text in sections.items():
        publish("experts.md", name, text)


def _rate(figure: str, name: str, result: Result) -> list[object]:
    best = best_peer(result, figure)
    medians = [median(result, contender, figure) for contender in (PACKED, MAPPED, LLAMA, IK)]
    ratios = [Ratio.of(series(result, ours, figure), best) for ours in (PACKED, MAPPED)]
    return [RATES[figure], name, *medians, *ratios]


def _limits(name: str, result: Result, file: Path) -> list[object]:
    read = _bytes_read_for_a_token(file)
    bandwidth = series(result, PACKED, "bandwidth")
    share = Ratio.of([rate * read for rate in series(result, PACKED, "decode_after_16")], bandwidth)
    step = Ratio.of(series(result, PACKED, "step_of_4"), series(result, PACKED, "step_of_1"))
    sizes = [f"{nbytes / 1e6:,.0f}" for nbytes in (file.stat().st_size, read)]
    return [name, *sizes, f"{statistics.median(bandwidth) / 1e9:.1f}", share, step]


def _bytes_read_for_a_token(file: Path) -> int:
    """The active weights, without the embedding table unless the head shares it."""
    checkpoint = open_checkpoint(file)
    graph = Model(checkpoint).graph(checkpoint)
    embedding = graph.find(ops.Embed)[0].table
    is_tied = graph.find(ops.Linear)[-1].weight is embedding
    return describe_active_weights(graph)["active_weight_bytes"] - (0 if is_tied else embedding.nbytes)
