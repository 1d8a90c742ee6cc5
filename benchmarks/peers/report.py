"""Turns the rounds into the tables of a page of the docs."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.peers.chart import chart
from benchmarks.peers.measure import DEPTHS, OURS
from benchmarks.peers.results import RATES, Result, Results, best_peer, median, number, runtimes_in, series
from benchmarks.publish import DOCS, publish, publish_row, table
from benchmarks.ratios import Ratio
from runtime_core.formats.gguf_file import read_gguf

PAGES = {"cpu": "performance", "openvino": "performance-openvino"}
_COSTS = {  # lower is better
    "first_token_seconds": "Start to first token, s",
    "first_answer_seconds": "And 32 more, s",
    "peak_megabytes": "Peak memory, MB",
}
_TITLES = {
    "limits": ["File", "Arithmetic, G/s", "Prefill's share"],
    "steps": ["File", "Step of 4 over 1", "Its share of arithmetic", "Step of 8 over 1", "Its share"],
    "depth": ["File", "KV type", "KV, MB", "Prefill", "Decode"],
    "kv accuracy": ["File", "`f16` alone", "`q16` alone", "`q8_0` alone", "All, with `q8_0`", "llama.cpp with `q8_0`"],
    "restart": ["File", "First start, s", "Second, s", "Second over first", "First, MB", "Second, MB"],
    "accuracy": ["File", OURS, "llama.cpp", "Ratio"],
}


def write_report(results: Results, files: Mapping[str, Path], setting: str, device: str) -> None:
    depth = DEPTHS[device]
    long_rates = {f"prefill_{depth}": f"Prefill, {depth:,} tokens", f"decode_after_{depth}": f"Decode after {depth:,}"}
    rows_by_section = {"accuracy": _accuracy} | (
        {"restart": _restart}
        if device == "openvino"
        else {"limits": _limits, "steps": _steps, "depth": _depth, "kv accuracy": _kv_accuracy}
    )
    lengths = (16, 512, depth)
    python = [[name, *(_python_time(result, length) for length in lengths)] for name, result in results.items()]
    sections = {
        "setting": setting,
        "rates": _comparison(results, RATES | long_rates),
        "costs": _comparison(results, _COSTS),
        "python": table(["File", *(f"After {length:,} tokens" for length in lengths)], python),
    }
    for section, rows_of in rows_by_section.items():
        rows = [[name, *row] for name, result in results.items() for row in rows_of(result, files[name])]
        sections[section] = table(_TITLES[section], rows)
    for name, text in sections.items():
        publish(f"{PAGES[device]}.md", name, text)
    panels = {figure: f"{title}, tokens/s" for figure, title in RATES.items()}
    panels |= {figure: f"{title} (lower is better)" for figure, title in _COSTS.items()}
    chart(_real(results), panels).savefig(DOCS / f"{PAGES[device]}.png", dpi=110)


def write_summary(results: Results, cpu: str) -> None:
    """Write one CPU's row: its lowest and highest ratio to the best peer, over the files with real weights."""
    real = _real(results)
    peers = runtimes_in(real)[1:]
    spans = []
    for figure in (*RATES, "first_token_seconds"):
        ratios = [ratio.value for result in real.values() if (ratio := _over_the_best(result, figure))]
        spans.append(f"{min(ratios):.2f} to {max(ratios):.2f}")
    publish_row("performance.md", "cpus", [cpu, ", ".join(peers), *spans])


def _real(results: Results) -> Results:
    return {name: result for name, result in results.items() if not name.startswith("Random")}


def _over_the_best(result: Result, figure: str) -> Ratio | None:
    theirs = best_peer(result, figure, min if figure in _COSTS else max)
    return Ratio.of(series(result, figure), theirs) if theirs else None


def _comparison(results: Results, figures: dict[str, str]) -> str:
    runtimes = runtimes_in(results)
    rows = []
    for figure, title in figures.items():
        for index, (name, result) in enumerate(entry for entry in results.items() if series(entry[1], figure)):
            medians = [number(median(result, figure, runtime)) for runtime in runtimes]
            rows.append(["" if index else title, name, *medians, _over_the_best(result, figure) or ""])
    return table(["", "File", *runtimes, "Over the best peer"], rows)


def _python_time(result: Result, length: int) -> str:
    typical, mean = (median(result, f"python{kind}_ms_after_{length}") for kind in ("_median", ""))
    return "-" if math.isnan(mean) else f"{typical:.2f} ({mean:.2f})"


def _share(rates: Iterable[float], amount: float, limits: list[float]) -> Ratio:
    return Ratio.of([rate * amount for rate in rates], limits)


def _weights(file: Path, *, with_head: bool) -> int:
    tensors = read_gguf(file)[1]
    return sum(each.rows * each.columns for name, each in tensors.items() if with_head or name.startswith("blk"))


def _limits(result: Result, file: Path) -> Iterable[list[object]]:
    yield [
        number(median(result, "arithmetic") / 1e9),
        _share(series(result, "prefill_512"), _weights(file, with_head=False), series(result, "arithmetic")),
    ]


def _steps(result: Result, file: Path) -> Iterable[list[object]]:
    row: list[object] = []
    for size in (4, 8):
        seconds = series(result, f"step_of_{size}")
        share = _share((size / each for each in seconds), _weights(file, with_head=True), series(result, "arithmetic"))
        row += [Ratio.of(seconds, series(result, "step_of_1")), f"{share.value:.2f}"]
    yield row


def _depth(result: Result, file: Path) -> Iterable[list[object]]:
    depth = DEPTHS["cpu"]
    for kv_type, suffix in (("`q16`", ""), ("`q8_0`", "_q8_0")) if result["long"] else ():
        kv_bytes, *rates = (
            median(result, name + suffix) for name in ("kv_bytes", f"prefill_{depth}", f"decode_after_{depth}")
        )
        yield [kv_type, *map(number, (kv_bytes / 1e6, *rates))]


def _restart(result: Result, file: Path) -> Iterable[list[object]]:
    times = ("first_token_seconds", "restart_seconds")
    medians = [number(median(result, figure)) for figure in (*times, "start_megabytes", "restart_megabytes")]
    yield [*medians[:2], Ratio.of(series(result, times[1]), series(result, times[0])), *medians[2:]]


def _accuracy(result: Result, file: Path) -> Iterable[list[object]]:
    if found := result.get("divergence"):
        yield [f"{found[OURS]:.4f}", f"{found['llama.cpp']:.4f}", f"{found[OURS] / found['llama.cpp']:.2f}"]


def _kv_accuracy(result: Result, file: Path) -> Iterable[list[object]]:
    if "q8_0" in (found := result.get("divergence", {})):
        yield [f"{found[name]:.7f}" for name in ("f16", "q16")] + [
            f"{found[name]:.4f}" for name in ("q8_0", f"{OURS} q8_0", "llama.cpp q8_0")
        ]
