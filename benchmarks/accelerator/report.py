"""Renders what a run has found as Markdown that can be attached to an issue."""

import os
import platform
from collections import Counter, defaultdict
from collections.abc import Iterator

from benchmarks.accelerator.plan import Case, Contender
from benchmarks.accelerator.results import Results, StageResults
from benchmarks.accelerator.targets import NOT_MEASURED, batch_scaling, ratio_text, targets
from benchmarks.publish import table
from runtime_core.errors import format_bytes


def render(results: Results) -> str:
    sections = {
        "Targets for an H100": [table(["", "Target", "Figure", "Verdict"], targets(results))],
        "Checks against NumPy": _checks(results),
        "Failures": _failures(results),
        "Rates, in tokens a second": [x for found in results.stages if found.rates for x in _stage(results, found)],
        "KL divergence from float32": [_bullets(f"{name}: {x:.6f}" for name, x in results.divergences.items())],
        "Not measured": [_bullets(_not_measured(results))],
        "Warnings": [_bullets(sorted(results.warnings.copy()))],
    }
    blocks = list(_heading(results))
    for title, content in sections.items():
        if content := list(filter(None, content)):
            blocks += [f"## {title}", *content]
    return "\n\n".join(blocks) + "\n"


def _heading(results: Results) -> Iterator[str]:
    machine, settings = results.machine, results.settings
    peak = f"{machine.bandwidth / 1e9:,.0f} GB/s" if machine.bandwidth else "unknown; give it with --bandwidth"
    ending = "" if results.finished else ", and did not finish"
    yield f"# runtime-core on {machine.name}"
    yield _bullets(
        [
            f"Command: `{settings.command}`",
            f"It ran for {results.seconds:.0f} s of a budget of {60 * settings.minutes:.0f} s{ending}",
            f"Device: {machine.device}, with {format_bytes(machine.free_bytes)} free. Peak bandwidth: {peak}",
            f"Host: {platform.platform()}, with {os.cpu_count()} processors",
            f"Versions: {', '.join(f'{name} {version}' for name, version in machine.versions.items())}",
            f"transformers runs {'with' if settings.compile else 'without'} torch.compile",
        ]
    )
    if machine.driver:
        yield _code(machine.driver)


def _checks(results: Results) -> Iterator[str]:
    outcomes = list(results.checks.values())
    counts = Counter(outcome.status if outcome else "not run" for outcome in outcomes)
    yield ", ".join(f"{counts[status]} {status}" for status in ("passed", "skipped", "failed", "not run")) + "."
    groups = {
        "Decomposed": [each.name for each in outcomes if each and each.support == "decomposed"],
        "Skipped": [each.name for each in outcomes if each and each.status == "skipped"],
    }
    yield _bullets(f"{title}: {'; '.join(names)}" for title, names in groups.items() if names)


def _failures(results: Results) -> Iterator[str]:
    """One fault may fail dozens of checks, so each reason is given once."""
    by_reason = defaultdict(list)
    for subject, failure in results.failures:
        by_reason[str(failure)].append((subject, failure.detail))
    for reason, failed in by_reason.items():
        yield f"**{'; '.join(subject for subject, _ in failed)}**: {reason}"
        if detail := failed[0][1]:
            yield f"<details><summary>Traceback</summary>\n\n{_code(detail)}\n\n</details>"


def _stage(results: Results, found: StageResults) -> Iterator[str]:
    ours, *others = cases = found.stage.cases

    def rate(contender: Contender, case: Case) -> str:
        if case not in cases[contender]:
            return ""
        if (median := found.rate(contender, case)) is None:
            return "failed" if (contender, case) in found.failed else NOT_MEASURED
        share = results.share(found, contender, case)
        return f"{median:,.1f}" + (f" ({share:.1%} of the bandwidth)" if share else "")

    def ratio(other: Contender, case: Case) -> str:
        over = found.ratio((ours, case), (other, case))
        return ratio_text(found, over) if over else ""

    header = ["", *(each.name for each in cases), *(f"Over {each.name}" for each in others), "Rounds"]
    rows = [
        [
            case.name,
            *(rate(each, case) for each in cases),
            *(ratio(each, case) for each in others),
            len(found.rates.get((ours, case), [])),
        ]
        for case in cases[ours]
    ]
    notes = {"A token reads": f"{found.traffic.fixed / 1e9:.3f} GB besides its KV", **found.notes}
    if (scaling := batch_scaling(found)[0]) != NOT_MEASURED:
        notes["The total rate of a batch"] = scaling
    yield f"### {found.stage.title}"
    yield table(header, rows)
    yield _bullets(f"{subject}: {note}" for subject, note in notes.items())


def _not_measured(results: Results) -> Iterator[str]:
    unreached = "the time ran out" if results.finished else "the run did not get this far"
    if names := [name for name, outcome in results.checks.items() if not outcome]:
        yield f"{len(names)} checks, since {unreached}: {'; '.join(names)}"
    for found in results.stages:
        for contender, cases in found.stage.cases.items():
            tried = found.rates.keys() | found.failed
            if missing := [case.name for case in cases if (contender, case) not in tried]:
                which = "" if len(missing) == len(cases) else f" ({'; '.join(missing)})"
                yield f"{found.stage.title}, {contender.name}{which}: {found.left_out.get(contender, unreached)}"


def _bullets(items: Iterator[str] | list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _code(text: str) -> str:
    return f"```\n{text.strip()}\n```"
