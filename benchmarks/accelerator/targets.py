"""The targets, which are set for an H100, each with its figure and whether that meets it."""

from collections.abc import Iterator
from itertools import pairwise

from benchmarks.accelerator.plan import (
    DECODE,
    DRAFTED,
    KEYED_GRAPHS,
    ONE_GRAPH,
    OURS,
    TRANSFORMERS,
    Case,
    Contender,
    prefill_name,
)
from benchmarks.accelerator.results import Results, StageResults
from benchmarks.ratios import Ratio

NOT_MEASURED = "not measured"
_SHARES = {"8B-F16": 0.85, "1.7B-F16": 0.70, "8B-Q4_0": 0.65, "8B-Q4_K_M": 0.65}
_UNKNOWN = (NOT_MEASURED, "")


def targets(results: Results) -> Iterator[tuple[str, str, str, str]]:
    """Yield each one's subject, target, figure and verdict."""
    stages = {found.stage.title: found for found in results.stages}
    for title, least in _SHARES.items():
        case = _case(stages.get(title), DECODE)
        share = case and results.share(stages[title], OURS, case)
        judged = (f"{share:.1%}", "met" if share >= least else "missed") if share else _UNKNOWN
        yield f"Decode, {title}", f"{least:.0%} of the bandwidth", *judged
    for title in _SHARES:
        figure, verdict = batch_scaling(stages[title]) if title in stages else _UNKNOWN
        if verdict != "missed" and not {1, 128} <= set(results.settings.batch_sizes):
            figure, verdict = _UNKNOWN
        yield f"Total rate from 1 to 128 sequences, {title}", "never falls", figure, verdict
    compiled = stages.get("8B-F16") if results.settings.compile else None
    prefill = _compare(compiled, prefill_name(4096), OURS, TRANSFORMERS, least=1)
    yield "Prefill of 4,096, 8B-F16, over compiled transformers", "1.00", *prefill
    drafted = _compare(stages.get("8B-F16 with a draft"), DRAFTED, KEYED_GRAPHS, ONE_GRAPH, least=1.05)
    yield "Shape-keyed graphs over one graph, 8B-F16 with a draft", "1.05", *drafted


def batch_scaling(found: StageResults) -> tuple[str, str]:
    """Compare each size of batch with the one before. Returns where the total rate falls, and the verdict."""
    batches = [case for case in found.stage.cases.get(OURS, []) if case.name.startswith("Batch")]
    gains = {(a.sequences, b.sequences): found.ratio((OURS, b), (OURS, a)) for a, b in pairwise(batches)}
    if falls := {sizes: gain for sizes, gain in gains.items() if gain and gain.value < 1}:
        figure = "; ".join(f"from {a} to {b}: {gain}" for (a, b), gain in falls.items())
        return f"falls {figure}", "missed" if any(gain.high < 1 for gain in falls.values()) else "unclear"
    return ("never falls", "met") if gains and all(gains.values()) else _UNKNOWN


def _case(found: StageResults | None, name: str) -> Case | None:
    cases = next(iter(found.stage.cases.values())) if found else []
    return next((case for case in cases if case.name == name), None)


def _compare(
    found: StageResults | None, name: str, ours: Contender, theirs: Contender, *, least: float
) -> tuple[str, str]:
    case = _case(found, name)
    ratio: Ratio | None = case and found.ratio((ours, case), (theirs, case))
    if not ratio:
        return _UNKNOWN
    return ratio_text(found, ratio), "met" if ratio.low >= least else "missed" if ratio.high < least else "unclear"


def ratio_text(found: StageResults, ratio: Ratio) -> str:
    return str(ratio) if found.alternated else f"{ratio.value:.2f} (not alternated)"
