"""The ratio of two series that were measured in alternation."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t at 97.5%, by degrees of freedom. Beyond the table its last value errs on the wide side.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)


@dataclass(frozen=True)
class Ratio:
    """The geometric mean of the rounds' ratios, with its 95% interval. Pairing cancels the machine's slow drift."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratio":
        logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
        mean = statistics.mean(logs)
        if len(logs) == 1:
            return cls(math.exp(mean), 0, math.inf)
        margin = _T[min(len(logs) - 1, len(_T)) - 1] * statistics.stdev(logs) / math.sqrt(len(logs))
        return cls(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))

    def __str__(self) -> str:
        interval = f"{self.low:.2f} to {self.high:.2f}" if self.low else "one round"
        return f"{self.value:.2f} ({interval})"
