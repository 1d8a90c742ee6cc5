"""What a draft is worth and what it costs, from the latest steps."""

from collections import deque

_BINS = 5
_TRUST, _EARLIER_TRUST = 3.0, 12.0  # the observations that a drafter's word, and earlier requests, count for
_ODDS_MEMORY, _TRUST_MEMORY, _COST_MEMORY = 0.98, 0.8, 0.95  # of the weight of what came before
_SURPRISE, _MEMORY_AFTER_SURPRISE = 0.01, 0.3  # a run of outcomes that unlikely means that the text has changed


class AcceptanceRates:
    """How often guesses of each confidence were right. At first as often as in `earlier`, or as the drafter says."""

    def __init__(self, earlier: "AcceptanceRates | None" = None) -> None:
        self._earlier = earlier
        self._right, self._seen, self._trust = (
            [0.0] * _BINS,
            [0.0] * _BINS,
            [_EARLIER_TRUST if earlier else _TRUST] * _BINS,
        )
        self._latest: deque[float] = deque(earlier._latest if earlier else [0.8], maxlen=12)  # confidences
        self._outcome, self._run_chance = True, 1.0

    def of(self, confidence: float) -> float:
        index, first = _bin(confidence), self._earlier.of(confidence) if self._earlier else confidence
        return (self._right[index] + self._trust[index] * first) / (self._seen[index] + self._trust[index])

    def record(self, confidence: float, right: bool) -> None:
        index, chance, memory = _bin(confidence), self.of(confidence), _ODDS_MEMORY
        self._run_chance = (self._run_chance if right == self._outcome else 1) * (chance if right else 1 - chance)
        self._outcome = right
        if self._run_chance < _SURPRISE:
            memory, self._run_chance = _MEMORY_AFTER_SURPRISE, 1
        self._right[index] = memory * self._right[index] + right
        self._seen[index] = memory * self._seen[index] + 1
        self._trust[index] *= min(memory, _TRUST_MEMORY)
        self._latest.append(confidence)
        if self._earlier:
            self._earlier.record(confidence, right)

    def worth_of_guesses(self, count: int, *, gain: float, cost: float) -> float:
        """Before they are made. Each gains if it is right, and costs only if it seems likely enough to be verified."""
        chances = [self.of(confidence) for confidence in self._latest]
        total, usual = 0.0, sum(chances) / len(chances)
        for _ in range(count):
            total += sum(max(0, chance * gain - cost) for chance in chances) / len(chances)
            gain *= usual
        return total


class StepCosts:
    """A line through the seconds of the latest decode steps, by their number of tokens."""

    def __init__(self) -> None:
        self.guessing = 0.0  # seconds for one more guess of every sequence
        self._slope = self._tokens = self._seconds = self._variance = self._covariance = 0.0
        self._emitted = self._spent = 0.0

    @property
    def known(self) -> bool:
        return self._spent > 0

    @property
    def per_token_emitted(self) -> float:
        return self._spent / self._emitted

    @property
    def per_token_verified(self) -> float:
        """The line's slope and a margin, since the guesses that seem likeliest have partly been lucky."""
        return 1.1 * self._slope

    def record(self, *, tokens: int, seconds: float, emitted: int, guessing: float) -> None:
        if self.known:  # a compile, or another program's turn, says nothing of the next step
            seconds = min(seconds, 3 * self._seconds * max(1, tokens / self._tokens))
        else:
            self._slope = 0.15 * seconds / tokens  # a hopeful start
        rate = 1 - _COST_MEMORY if self.known else 1
        across, up = tokens - self._tokens, seconds - self._seconds
        self._tokens, self._seconds = self._tokens + rate * across, self._seconds + rate * up
        self._variance = (1 - rate) * (self._variance + rate * across * across)
        self._covariance = (1 - rate) * (self._covariance + rate * across * up)
        # While the steps do not vary, the slope stays and slowly sinks, so that drafting is tried again.
        self._slope = max(0, (self._covariance + 0.997 * self._slope) / (self._variance + 1))
        self._emitted += rate * (emitted - self._emitted)
        self._spent += rate * (seconds + guessing - self._spent)

    def record_guessing(self, seconds: float) -> None:
        self.guessing += 0.2 * (min(seconds, 3 * self.guessing) - self.guessing) if self.guessing else seconds


def _bin(confidence: float) -> int:
    return min(_BINS - 1, int(confidence * _BINS))
