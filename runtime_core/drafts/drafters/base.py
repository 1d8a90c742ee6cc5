"""What every strategy offers."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.engine.sequence import Sequence
from runtime_core.errors import Error, ModelError
from runtime_core.scheduler import Scheduler
from runtime_core.scheduler.kv_groups import ByGroup

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]


class DraftToken(NamedTuple):
    token: int
    confidence: float  # from 0 to 1; the speculator learns what it is worth


class Drafter(ABC):
    catching_up = False  # whether the last call also computed many earlier tokens, so that its time is not typical
    run_length = 1  # the guesses that one pass makes; it writes KV that far ahead, and all but the first are free
    reads: tuple[str, ...] = ()  # the target's outputs that it must `observe`
    lookahead = 0  # tokens after a position on which its KV there depends, if that lies in the target's blocks

    @abstractmethod
    def guess(self, sequences: list[Sequence]) -> dict[Sequence, DraftToken]:
        """The token after each one's `tokens` and `draft`. One that it has no guess for is left out."""

    @abstractmethod
    def keep_only(self, running: Container[Sequence]) -> None:
        """Forget the others."""

    def observe(self, sequence: Sequence, states: Floats) -> int:
        """Takes [reads, tokens, width] for the last tokens computed. Returns how many the prefix cache may have."""
        return sequence.computed

    def reset(self, context: int, tokens: ByGroup) -> None:  # noqa: B027
        """Called when the target drops its KV, with the room that it leaves for the draft's."""

    def stats(self) -> dict[str, int]:
        return {"weight_bytes": 0, "steps": 0}

    def close(self) -> None:  # noqa: B027
        """Called before the target closes."""


class GraphDrafter(Drafter):
    """One that runs on a device."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._warned = scheduler, False

    def stats(self) -> dict[str, int]:
        nbytes = sum(runner.program.nbytes for runner in self._scheduler.runners)
        return {"weight_bytes": nbytes, "steps": self._scheduler.steps}

    def close(self) -> None:
        self._scheduler.close()

    def _warn(self, error: Error) -> None:
        level, self._warned = logging.DEBUG if self._warned else logging.WARNING, True
        log.log(level, "the draft failed (%s), so the request goes on without it", error.cause)


def likeliest(logits: Floats) -> DraftToken:
    if not np.isfinite(logits).all():
        raise ModelError("it produced NaN or infinite logits")
    best = int(logits.argmax())
    return DraftToken(best, 1 / float(np.exp(logits - logits[best]).sum()))
