"""Turns the rounds into the tables and the chart of a page of the docs."""

import math
import statistics
from typing import Any

from matplotlib.figure import Figure

from benchmarks.peers.measure import OURS, RUNNERS
from benchmarks.publish import DOCS, publish, table
from benchmarks.ratios import Ratio

Results = dict[str, dict[str, Any]]

PAGES = {"cpu": "performance", "openvino": "performance-openvino"}
PEERS = [runtime for runtime in RUNNERS if runtime != OURS]
RATES = {
    "decode_after_16": "Decode, 128 tokens",
    "prefill_512": "Prefill, 512 tokens",
    "batch": "Eight sequences",
    "decode_after_512": "Decode after 512",
    "decode_after_4096": "Decode after 4,096",
    "prefill_4096": "Prefill, 4,096 tokens",
}
COSTS = {"first_token_seconds": "Start to first token, s", "peak_megabytes": "Peak memory, MB"}
_RESTART_TITLES = ["File", "First start, s", "Second, s", "Second over first", "First, MB", "Second, MB"]
_LIMIT_TITLES = ["File", "Bandwidth, GB/s", "Decode's share of it", "Step of 4 over 1", "Step of 8 over 1"]
_COLOURS = dict(zip(RUNNERS, ("#0b6e99", "#c9772b", "#9aa0a6"), strict=True))


def write_report(results: Results, setting: str, device: str) -> None:
    lengths = (16, 512, 4096)
    python = [[name, *(_python_time(result, length) for length in lengths)] for name, result in results.items()]
    sections = {
        "setting": setting,
        "rates": _comparison(results, RATES),
        "costs": _comparison(results, COSTS),
        "python": table(["File", *(f"After {length:,} tokens" for length in lengths)], python),
        "accuracy": table(["File", OURS, "llama.cpp", "Ratio"], map(_accuracy, results.items())),
    }
    if device == "openvino":
        sections["restart"] = table(_RESTART_TITLES, map(_restart, results.items()))
    else:
        sections["limits"] = table(_LIMIT_TITLES, map(_limits, results.items()))
    for name, text in sections.items():
        publish(f"{PAGES[device]}.md", name, text)
    _chart(results).savefig(DOCS / f"{PAGES[device]}.png", dpi=110)


def write_summary(results: Results, setting: str) -> None:
    figures = {figure: RATES[figure] for figure in ("decode_after_16", "prefill_512", "batch")} | COSTS
    rows = [[*_limits(entry), _accuracy(entry)[-1]] for entry in results.items()]
    tables = [_comparison(results, figures), table([*_LIMIT_TITLES, "KL over llama.cpp's"], rows)]
    publish(f"{PAGES['cpu']}.md", "second cpu", "\n\n".join([setting, *tables]))


def _series(result: dict[str, Any], figure: str, runtime: str = OURS) -> list[float]:
    return [each[runtime][figure] for each in result["short"] + result["long"] if figure in each[runtime]]


def _median(result: dict[str, Any], figure: str, runtime: str = OURS) -> float:
    return statistics.median(_series(result, figure, runtime) or [math.nan])


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.{0 if value >= 100 else 1 if value >= 2 else 2}f}"


def _comparison(results: Results, figures: dict[str, str]) -> str:
    rows = []
    for figure, title in figures.items():
        for index, (name, result) in enumerate(results.items()):
            medians = [_number(_median(result, figure, runtime)) for runtime in RUNNERS]
            theirs = [_series(result, figure, peer) for peer in PEERS]
            ratios = [Ratio.of(_series(result, figure), series) if series else "" for series in theirs]
            rows.append(["" if index else title, name, *medians, *ratios])
    return table(["", "File", *RUNNERS, *(f"Over {peer}" for peer in PEERS)], rows)


def _python_time(result: dict[str, Any], length: int) -> str:
    typical, mean = (_median(result, f"python{kind}_ms_after_{length}") for kind in ("_median", ""))
    return f"{typical:.2f} ({mean:.2f})"


def _restart(entry: tuple[str, dict[str, Any]]) -> list[object]:
    name, result = entry
    times = ("first_token_seconds", "restart_seconds")
    sizes = ("start_megabytes", "restart_megabytes")
    medians = [_number(_median(result, figure)) for figure in (*times, *sizes)]
    return [name, *medians[:2], Ratio.of(_series(result, times[1]), _series(result, times[0])), *medians[2:]]


def _limits(entry: tuple[str, dict[str, Any]]) -> list[object]:
    """A row of the limits table. These models tie their embeddings, so a step reads the whole file."""
    name, result = entry
    read = [rate * _median(result, "file_bytes") for rate in _series(result, "decode_after_16")]
    steps = [Ratio.of(_series(result, f"step_of_{size}"), _series(result, "step_of_1")) for size in (4, 8)]
    return [name, _number(_median(result, "bandwidth") / 1e9), Ratio.of(read, _series(result, "bandwidth")), *steps]


def _accuracy(entry: tuple[str, dict[str, Any]]) -> list[str]:
    name, result = entry
    ours = result["divergence"][OURS]
    theirs = result["divergence"]["llama.cpp"]
    return [name, f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.2f}"]


def _chart(results: Results) -> Figure:
    rates = {
        figure: f"{RATES[figure]}, tokens/s" for figure in RATES if figure not in ("decode_after_512", "prefill_4096")
    }
    panels = rates | {figure: f"{title} (lower is better)" for figure, title in COSTS.items()}
    chart = Figure(figsize=(13, 6.5), layout="constrained")
    for axes, (figure, title) in zip(chart.subplots(2, 3).flat, panels.items(), strict=True):
        for offset, runtime in enumerate(RUNNERS, start=-1):
            places = [index + 0.28 * offset for index in range(len(results))]
            medians = [_median(result, figure, runtime) for result in results.values()]
            bars = axes.bar(places, medians, 0.27, label=runtime, color=_COLOURS[runtime])
            axes.bar_label(bars, map(_number, medians), fontsize=7, rotation=90, padding=2)
        axes.set(
            title=title,
            xticks=range(len(results)),
            xticklabels=[name.replace("-", "\n") for name in results],
            yticks=[],
            ymargin=0.15,
        )
        axes.spines[["top", "right", "left"]].set_visible(False)
    chart.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return chart
