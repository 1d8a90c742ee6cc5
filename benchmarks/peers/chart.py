"""Draws the runtimes' medians as bars."""

from matplotlib.figure import Figure

from benchmarks.peers.measure import RUNTIMES
from benchmarks.peers.results import Results, median, number, runtimes_in

_COLOURS = dict(zip(RUNTIMES, ("#0b6e99", "#c9772b", "#6a8f3c", "#9aa0a6"), strict=True))


def chart(results: Results, panels: dict[str, str]) -> Figure:
    """`panels` has the title of each of six figures."""
    runtimes = runtimes_in(results)
    width = 0.86 / len(runtimes)
    drawing = Figure(figsize=(13, 6.5), layout="constrained")
    for axes, (figure, title) in zip(drawing.subplots(2, 3).flat, panels.items(), strict=True):
        for offset, runtime in enumerate(runtimes):
            places = [index + width * (offset - (len(runtimes) - 1) / 2) for index in range(len(results))]
            medians = [median(result, figure, runtime) for result in results.values()]
            bars = axes.bar(places, medians, 0.96 * width, label=runtime, color=_COLOURS[runtime])
            axes.bar_label(bars, map(number, medians), fontsize=7, rotation=90, padding=2)
        labels = [name.replace("-", "\n") for name in results]
        axes.set(title=title, xticks=range(len(results)), xticklabels=labels, yticks=[], ymargin=0.15)
        axes.spines[["top", "right", "left"]].set_visible(False)
    drawing.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(runtimes), frameon=False)
    return drawing
