"""Running estimates of how often a draft is right and of what a step costs. They decide the draft's length."""

from collections import deque

from runtime_core.graph import Graph, ops
from runtime_core.models import describe_active_weights

_BINS = 5  # of confidence

DENSE_VERIFY_COST = 0.15  # of one more token, as a share of a step; optimistic, so that drafting gets tried

# How many observations a prior counts for: the drafter's own confidence, or the rate over all requests.
_CONFIDENCE_PRIOR_WEIGHT = 3.0
_SHARED_PRIOR_WEIGHT = 12.0

# Each new observation multiplies the weight of what came before by one of these.
_RATE_DECAY = 0.98
_PRIOR_DECAY = 0.8
_COST_DECAY = 0.95
_DECAY_AFTER_SURPRISE = 0.3

_SURPRISE = 0.01  # a streak of right or wrong guesses that is less likely than this means that the text has changed


class AcceptanceRates:
    """Estimates the chance that a guess is right from the drafter's confidence in it.

    Each bin of confidence keeps decaying counts of its guesses. Until it has many, the estimate leans on a prior: the
    estimate of `shared`, which collects the guesses of all requests, or else the confidence itself.
    """

    def __init__(self, shared: "AcceptanceRates | None" = None) -> None:
        self._shared = shared
        self._right = [0.0] * _BINS
        self._seen = [0.0] * _BINS
        self._prior_weight = [_SHARED_PRIOR_WEIGHT if shared else _CONFIDENCE_PRIOR_WEIGHT] * _BINS
        self._recent_confidences: deque[float] = deque(shared._recent_confidences if shared else [0.8], maxlen=12)
        self._last_was_right = True
        self._streak_chance = 1.0

    def chance(self, confidence: float) -> float:
        """The chance that a guess with this confidence is right."""
        index = _bin(confidence)
        prior = self._shared.chance(confidence) if self._shared else confidence
        weight = self._prior_weight[index]
        return (self._right[index] + weight * prior) / (self._seen[index] + weight)

    def record(self, confidence: float, right: bool) -> None:
        """Count one guess, here and in the shared rates. After a surprising streak, forget most of its bin's past."""
        chance = self.chance(confidence)
        if right != self._last_was_right:
            self._streak_chance = 1
        self._streak_chance *= chance if right else 1 - chance
        self._last_was_right = right
        decay = _RATE_DECAY
        if self._streak_chance < _SURPRISE:
            decay = _DECAY_AFTER_SURPRISE
            self._streak_chance = 1

        index = _bin(confidence)
        self._right[index] = decay * self._right[index] + right
        self._seen[index] = decay * self._seen[index] + 1
        self._prior_weight[index] *= min(decay, _PRIOR_DECAY)
        self._recent_confidences.append(confidence)
        if self._shared:
            self._shared.record(confidence, right)

    def expected_saving(self, count: int, *, gain: float, cost: float) -> float:
        """The seconds that the next `count` guesses should save, if their confidences are like the recent ones.

        A guess saves `gain` if it and those before it are right, and verifying it takes `cost`. A guess that is not
        expected to repay that cost is never verified, so it counts as zero.
        """
        chances = [self.chance(confidence) for confidence in self._recent_confidences]
        mean_chance = sum(chances) / len(chances)
        total = 0.0
        for _ in range(count):
            total += sum(max(0, chance * gain - cost) for chance in chances) / len(chances)
            gain *= mean_chance
        return total


class StepCosts:
    """Estimates what decoding and drafting cost, in seconds, from moving averages over the latest decode steps.

    A step's time is fitted as a straight line in its number of tokens. The slope is the cost of verifying one more.
    It starts as `verify_cost` times a step's time.
    """

    def __init__(self, verify_cost: float) -> None:
        self._verify_cost = verify_cost
        self.per_draft_pass = 0.0  # seconds for one pass of the drafter over all sequences
        self._slope = 0.0
        self._mean_tokens = 0.0
        self._mean_seconds = 0.0
        self._variance = 0.0  # of a step's tokens
        self._covariance = 0.0  # of its tokens and its seconds
        self._mean_emitted = 0.0
        self._mean_seconds_with_drafting = 0.0

    @property
    def known(self) -> bool:
        """Whether a step has been recorded. The costs per token are valid only then."""
        return self._mean_seconds_with_drafting > 0

    @property
    def per_token_emitted(self) -> float:
        """The seconds that one token of an answer takes, drafting included. An accepted guess saves this much."""
        return self._mean_seconds_with_drafting / self._mean_emitted

    @property
    def per_token_verified(self) -> float:
        """The seconds that one more token adds to a step, and a margin since the likeliest guesses are overrated."""
        return 1.1 * self._slope

    def record_step(self, *, tokens: int, seconds: float, emitted: int, drafting_seconds: float) -> None:
        """Count a step that computed `tokens` in `seconds`, and added `emitted` tokens to the answers."""
        if self.known:
            # Outliers are clipped: a compile, or another program's turn on the device, says nothing of the next step.
            seconds = min(seconds, 3 * self._mean_seconds * max(1, tokens / self._mean_tokens))
        else:
            self._slope = self._verify_cost * seconds / tokens
        rate = 1 - _COST_DECAY if self.known else 1
        extra_tokens = tokens - self._mean_tokens
        extra_seconds = seconds - self._mean_seconds
        self._mean_tokens += rate * extra_tokens
        self._mean_seconds += rate * extra_seconds
        self._variance = (1 - rate) * (self._variance + rate * extra_tokens * extra_tokens)
        self._covariance = (1 - rate) * (self._covariance + rate * extra_tokens * extra_seconds)
        # While all steps have the same size, the old slope stays and slowly sinks, so that drafting is tried again.
        self._slope = max(0, (self._covariance + 0.997 * self._slope) / (self._variance + 1))
        self._mean_emitted += rate * (emitted - self._mean_emitted)
        self._mean_seconds_with_drafting += rate * (seconds + drafting_seconds - self._mean_seconds_with_drafting)

    def record_draft_pass(self, seconds: float) -> None:
        if self.per_draft_pass:
            clipped = min(seconds, 3 * self.per_draft_pass)
            self.per_draft_pass += 0.2 * (clipped - self.per_draft_pass)
        else:
            self.per_draft_pass = seconds


def expected_verify_cost(graph: Graph) -> float:
    """Guess the share of a step that a second token adds. It reads the experts that the first did not choose."""
    if not graph.expert_stages:
        return DENSE_VERIFY_COST
    new_bytes = 0.0
    for node in graph.find(ops.BaseExperts):
        chosen = node.active / len(node.up)
        new_bytes += chosen * (1 - chosen) * sum(weight.origin.nbytes for weight in node.weights)
    return max(DENSE_VERIFY_COST, new_bytes / describe_active_weights(graph)["active_weight_bytes"])


def _bin(confidence: float) -> int:
    return min(_BINS - 1, int(confidence * _BINS))
