"""Turns the rounds into the tables of docs/recurrent.md."""

from typing import Any

from benchmarks.peers.contenders import COSTS, LLAMA, Result, best_peer, median, series, setting
from benchmarks.peers.fork import IK
from benchmarks.peers.measure import OURS
from benchmarks.peers.results import RATES
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio

ROLLBACK = "rollback"


def write_report(results: dict[str, Result], *, soak: list[dict[str, Any]]) -> None:
    rates = table(
        ["", "File", OURS, LLAMA, IK, "Ours over the best peer"],
        [_beside_peers(figure, name, result) for figure in RATES | COSTS for name, result in results.items()],
    )
    states = table(
        ["File", "Verifying 4 rows, in steps", "Turn 20 over turn 2", "Most tokens in a turn", "Our KL", "llama.cpp's"],
        [_own_figures(name, result) for name, result in results.items()],
    )
    header = ["Requests", "Drafted tokens", "Replays", "Slots", "Pool, MB", "Resident, MB"]
    publish("recurrent.md", "rates", f"{setting(results)}\n\n{rates}")
    publish("recurrent.md", "states", states)
    publish("recurrent.md", "soak", table(header, map(_soak_row, soak)))


def _beside_peers(figure: str, name: str, result: Result) -> list[object]:
    medians = [median(result, contender, figure) for contender in (OURS, LLAMA, IK)]
    return [(RATES | COSTS)[figure], name, *medians, Ratio.of(series(result, OURS, figure), best_peer(result, figure))]


def _own_figures(name: str, result: Result) -> list[object]:
    pairs = (("verify_step", "plain_step"), ("last_turn_ms", "second_turn_ms"))
    ratios = [Ratio.of(series(result, ROLLBACK, over), series(result, ROLLBACK, under)) for over, under in pairs]
    divergences = [f"{result['divergence'][runtime]:.5f}" for runtime in (OURS, LLAMA)]
    return [name, *ratios, max(series(result, ROLLBACK, "most_computed")), *divergences]


def _soak_row(report: dict[str, Any]) -> list[object]:
    stats = report["stats"]
    hits, misses = stats["graph_cache"]["hits"], stats["graph_cache"]["misses"]
    counts = [f"{report['requests']:,}", f"{stats['draft']['drafted']:,}", f"{hits / (hits + misses):.2%}"]
    sizes = [f"{nbytes / 1e6:.0f}" for nbytes in (stats["pool"]["reserved_bytes"], report["resident_bytes"])]
    return [*counts, stats["kv"]["total_slots"], *sizes]
