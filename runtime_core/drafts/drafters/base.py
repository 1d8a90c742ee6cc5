"""The interface of a drafter, and what the drafters that run on a device have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.engine.sequence import Sequence
from runtime_core.errors import Error, ModelError, cause_of
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import ByGroup

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]


class DraftToken(NamedTuple):
    """A guess at the next token."""

    token: int
    confidence: float  # from 0 to 1; the speculator learns how often each confidence is right


class Drafter(ABC):
    """Guesses the next tokens of running sequences. The speculator asks for one token of each sequence at a time."""

    # Whether the last `guess` also computed many earlier tokens, so that its time was not typical.
    catching_up = False
    # How many guesses one pass makes. The pass writes KV that far ahead, and every guess after the first is free.
    run_length = 1
    # The names of the target's outputs that `observe` must be given.
    reads: tuple[str, ...] = ()
    # How many tokens after a position the draft's KV there depends on, if that KV lies in the target's blocks.
    lookahead = 0

    @abstractmethod
    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        """Guess the token after each sequence's `tokens` and `draft`. A sequence with no guess is left out."""

    @abstractmethod
    def keep_only(self, running: Container[Sequence]) -> None:
        """Forget every sequence that is not in `running`."""

    def observe(self, sequence: Sequence, states: Floats) -> int:
        """Take the target's hidden states, [reads, tokens, width], for the last tokens that it computed.

        Returns how many of the sequence's tokens may go into the prefix cache. For a head, they are those with draft
        KV.
        """
        return sequence.computed

    def reset(self, context: int, tokens: ByGroup) -> None:  # noqa: B027
        """Called when the target frees its KV. From then on each of the draft's KV groups may hold `tokens`."""

    def stats(self) -> dict[str, int]:
        return {"weight_bytes": 0, "steps": 0}

    def close(self) -> None:  # noqa: B027
        """Called before the target closes."""


class GraphDrafter(Drafter):
    """A drafter that runs a graph on a device, through a `Scheduler` of its own."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._warned = False

    def stats(self) -> dict[str, int]:
        nbytes = sum(runner.program.nbytes for runner in self._scheduler.runners)
        return {"weight_bytes": nbytes, "steps": self._scheduler.steps}

    def close(self) -> None:
        self._scheduler.close()

    def _warn(self, error: Error) -> None:
        level = logging.DEBUG if self._warned else logging.WARNING
        self._warned = True
        log.log(level, "the draft failed (%s), so the request goes on without it", cause_of(error))


def likeliest(logits: Floats) -> DraftToken:
    """Return the token with the highest logit. Its confidence is its softmax probability."""
    if not np.isfinite(logits).all():
        raise ModelError("it produced NaN or infinite logits")
    best = int(logits.argmax())
    return DraftToken(best, 1 / float(np.exp(logits - logits[best]).sum()))
