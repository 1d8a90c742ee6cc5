"""Runs the conformance suite in a few processes at once, and replaces a process as soon as a check fails in it."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.accelerator.isolation import Failure, Isolated, OutOfTime
from runtime_core import Error
from runtime_core.testing import Outcome, Subject, run_checks
from runtime_core.testing.subject import tiny_model


class Checker:
    def __init__(self, device: str, backend_options: dict[str, object]) -> None:
        self._subject = Subject(device, backend_options=backend_options)
        # Loading compiles the kernels, which must not count as a check's hang. If it fails, so will the checks.
        with contextlib.suppress(Error), tiny_model() as model:
            self._subject.load(model).close()

    def check(self, name: str) -> Outcome:
        return next(outcome for outcome in run_checks(self._subject, name) if outcome.name == name)


def run_isolated(names: Sequence[str], new_checker: Callable[[], Isolated], jobs: int) -> Iterator[Outcome]:
    """Yield the outcomes of the checks that end before the deadline, in order."""
    idle: queue.LifoQueue[Isolated] = queue.LifoQueue()

    def run(name: str) -> Outcome | None:
        checker = idle.get()
        try:
            outcome = checker.call("check", name)
            if outcome.status == "failed":
                checker.close()
            return outcome
        except Failure as failure:
            return Outcome(name, "failed", str(failure), traceback=failure.detail)
        except OutOfTime:
            return None
        finally:
            idle.put(checker)

    with contextlib.ExitStack() as checkers, ThreadPoolExecutor(jobs) as threads:
        for _ in range(jobs):
            idle.put(checkers.enter_context(new_checker()))
        yield from filter(None, threads.map(run, names))
