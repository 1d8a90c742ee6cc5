"""Shows how far a slow load has come: as a bar on a terminal, and otherwise in the log at the level INFO."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from runtime_core.errors import format_bytes
from runtime_core.graph import Weight

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0  # a load that is faster than this shows nothing
_SECONDS_BETWEEN_LINES = 5.0


class _Progress:
    def __init__(self, weights: Iterable[Weight]) -> None:
        self._pending = {weight.origin for weight in weights}
        self._total = sum(weight.nbytes for weight in self._pending)
        self._done = 0
        self._next_report = time.monotonic() + _QUIET_SECONDS
        self._bar: Any = None

    def advance(self, weight: Weight) -> None:
        if weight.origin not in self._pending:
            return
        self._pending.remove(weight.origin)
        self._done += weight.origin.nbytes
        if self._bar is not None:
            self._bar.update(weight.origin.nbytes)
        elif time.monotonic() >= self._next_report:
            self._report()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _report(self) -> None:
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm  # only now, since a quick load should not wait for the import

            class Bar(tqdm):  # type: ignore[type-arg]
                monitor_interval = 0  # or tqdm would start a thread that outlives the model

            units: dict[str, Any] = {"unit": "iB", "unit_scale": True, "unit_divisor": 1024}
            self._bar = Bar(desc="Loading", total=self._total, initial=self._done, leave=False, **units)
        else:
            log.info("loaded %s of %s of weights", format_bytes(self._done), format_bytes(self._total))
            self._next_report = time.monotonic() + _SECONDS_BETWEEN_LINES


_current: ContextVar[_Progress | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def loading(weights: Iterable[Weight]) -> Iterator[None]:
    """Follow the load of these weights during the block."""
    with contextlib.closing(_Progress(weights)) as progress:
        token = _current.set(progress)
        try:
            yield
        finally:
            _current.reset(token)


def note_loaded(weight: Weight) -> None:
    """Count a weight as loaded, for the progress that the user sees. Call it on the thread that runs `load_graph`."""
    if progress := _current.get():
        progress.advance(weight)
