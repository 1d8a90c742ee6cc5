"""`check`: the conformance suite, on real hardware."""

import dataclasses
import textwrap
from collections import Counter
from typing import Annotated

from typer import Option

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import BackendOptions, Json, backend_options, start_logging, verbose_flag


def check(
    device: Annotated[str, Option(help="auto, a backend, or backend:id; see `devices`.")] = "auto",
    only: Annotated[str, Option("--only", "-k", help="Run only the checks whose names hold this text.")] = "",
    backend_option: BackendOptions = None,
    as_json: Json = False,
    verbose: Annotated[int, verbose_flag()] = 0,
) -> None:
    """Check that a device computes, caches and frees as it should.

    runtime-core check --device numpy --only RoPE
    """
    from runtime_core.testing import Subject, run_checks  # slow to import

    start_logging(verbose)
    subject = Subject(device, backend_options=backend_options(backend_option))
    outcomes = []
    shown_faults = set()
    for outcome in run_checks(subject, only):
        outcomes.append(outcome)
        if not as_json:
            support = f" ({outcome.support})" if outcome.support else ""
            terminal.write(f"{outcome.status:8}{outcome.name}{support}{outcome.reason and ': '}{outcome.reason}\n")
            if outcome.traceback and outcome.reason not in shown_faults:  # one slip may fail dozens of checks
                shown_faults.add(outcome.reason)
                terminal.write(textwrap.indent(outcome.traceback, 8 * " "))
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {status: counts[status] for status in ("passed", "skipped", "failed")}
    if as_json:
        terminal.write_json({"device": subject.name, **totals, "checks": list(map(dataclasses.asdict, outcomes))})
    else:
        terminal.write(f"{subject.name}: {', '.join(f'{count} {status}' for status, count in totals.items())}\n")
    if totals["failed"]:
        raise runtime_core.DeviceError(
            f"{subject.name} failed {totals['failed']} of {len(outcomes)} checks", remedy="tell its plugin's authors"
        )
