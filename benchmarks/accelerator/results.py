"""All that a run has found so far."""

import statistics
from argparse import Namespace
from dataclasses import dataclass, field

from benchmarks.accelerator.isolation import Failure
from benchmarks.accelerator.machine import Machine
from benchmarks.accelerator.plan import Case, Contender, Stage
from benchmarks.accelerator.traffic import Traffic
from benchmarks.ratios import Ratio
from runtime_core.testing import Outcome


@dataclass
class StageResults:
    stage: Stage
    traffic: Traffic | None = None
    alternated: bool = True
    rates: dict[tuple[Contender, Case], list[float]] = field(default_factory=dict)  # one for each round
    failed: set[tuple[Contender, Case]] = field(default_factory=set)
    left_out: dict[Contender, str] = field(default_factory=dict)  # with the reason
    notes: dict[str, str] = field(default_factory=dict)

    def rate(self, contender: Contender, case: Case) -> float | None:
        """The median. A case that failed in any round has none."""
        rates = self._series(contender, case)
        return statistics.median(rates) if rates else None

    def ratio(self, ours: tuple[Contender, Case], theirs: tuple[Contender, Case]) -> Ratio | None:
        """Rounds are paired only if they alternated. Otherwise it is the ratio of the medians, with no interval."""
        if not (pairs := list(zip(self._series(*ours), self._series(*theirs), strict=False))):
            return None
        if self.alternated or ours[0] == theirs[0]:
            return Ratio.of(*zip(*pairs, strict=True))
        return Ratio.of([self.rate(*ours)], [self.rate(*theirs)])

    def _series(self, contender: Contender, case: Case) -> list[float]:
        return [] if (contender, case) in self.failed else self.rates.get((contender, case), [])


@dataclass
class Results:
    settings: Namespace
    machine: Machine
    checks: dict[str, Outcome | None]  # None until it has run
    stages: list[StageResults]
    failures: list[tuple[str, Failure]] = field(default_factory=list)  # each after what failed
    warnings: set[str] = field(default_factory=set)
    divergences: dict[str, float] = field(default_factory=dict)
    seconds: float = 0
    finished: bool = False

    def share(self, found: StageResults, contender: Contender, case: Case) -> float | None:
        """The share of the peak bandwidth that one sequence's plain decode takes."""
        rate, peak = found.rate(contender, case), self.machine.bandwidth
        if not (rate and peak and case.steps) or case.sequences > 1 or contender.draft:
            return None
        return rate * found.traffic.bytes_for(case) / peak
