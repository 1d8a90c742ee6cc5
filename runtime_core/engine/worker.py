"""The one thread that makes every device call of an engine, load and close included."""

import logging
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from runtime_core.backend.host import trim_heap
from runtime_core.engine.engine import Engine
from runtime_core.errors import ClosedError

log = logging.getLogger(__name__)

_BACKENDS_THREADS = 6  # roughly the number of a backend's threads whose heaps hold much memory
_WORTH_A_FULL_TRIM = 2**24  # bytes of a model
_STATS_SECONDS = 0.25  # how long `live_stats` waits for a step to end

T = TypeVar("T")
_Job = tuple[Callable[[Engine], Any], Future[Any]]


class Worker:
    """Steps the engine while it is busy, and runs other threads' jobs between steps."""

    def __init__(self, load: Callable[[], Engine]) -> None:
        self.loaded: Future[None] = Future()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may post at any moment
        self._refusal: str | None = None  # why the engine has stopped
        self._process = os.getpid()
        self._step_began: float | None = None
        self._engine: Callable[[], Engine | None] = lambda: None
        self._reading: Future[None] | None = None  # of the counters, for `live_stats`
        self._last_stats: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._main, args=(load,), name="runtime-core", daemon=True)
        self._thread.start()

    def post(self, job: Callable[[Engine], T]) -> Future[T]:
        """Have the worker's thread call `job` with the engine, before the next step."""
        if os.getpid() != self._process:
            raise ClosedError(
                "this model was loaded before a fork", remedy="load it in the child, or start children with 'spawn'"
            )
        future: Future[T] = Future()
        with self._lock:
            if self._refusal:
                raise self._closed()
            self._jobs.put((job, future))
        return future

    def busy_seconds(self) -> float:
        if self._refusal:
            raise self._closed()
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def live_stats(self) -> dict[str, Any]:
        """Return the counters between two steps if that is soon, and otherwise what can be known during this one."""
        reading = self._reading
        if reading is None or reading.done():  # however often this is called, a long step collects one job
            reading = self._reading = self.post(self._read_stats)
        patience = max(0, _STATS_SECONDS - self.busy_seconds())
        if wait([reading], patience).not_done and (engine := self._engine()):
            return self._last_stats | engine.occupancy()
        reading.result()
        return self._last_stats

    def _read_stats(self, engine: Engine) -> None:
        self._last_stats = engine.stats()

    def stop(self) -> None:
        """Fail the live requests and release everything. Returns when that is done."""
        if os.getpid() == self._process:
            self._refuse("the model was closed")
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _closed(self) -> ClosedError:
        return ClosedError(self._refusal, remedy="load the model again")

    def _refuse(self, reason: str) -> None:
        with self._lock:
            self._refusal = self._refusal or reason
            self._jobs.put(None)

    def _main(self, load: Callable[[], Engine]) -> None:
        try:
            engine = load()
        except BaseException as error:
            return self.loaded.set_exception(error)
        self._engine = weakref.ref(engine)
        self.loaded.set_result(None)
        try:
            while self._run_jobs(engine):
                self._step_began = time.monotonic()
                engine.step()
                self._step_began = None
        except BaseException as error:  # a fault of ours: nobody may be left waiting on a dead thread
            log.debug("the engine stopped", exc_info=True)
            self._refuse(f"the engine stopped after {type(error).__name__}: {error}")
            self._run_jobs(engine)
        large = sum(runner.program.nbytes for runner in engine.scheduler.runners) > _WORTH_A_FULL_TRIM
        engine.close(self._closed())
        del engine
        trim_heap(ended_threads=_BACKENDS_THREADS if large else 0)

    def _run_jobs(self, engine: Engine) -> bool:
        """Run posted jobs. Returns True once there is a step to run, or False when it is time to stop."""
        while self._refusal or not engine.busy or not self._jobs.empty():
            entry = self._jobs.get()
            if entry is None:
                return False
            _run(engine, *entry)
            del entry  # while idle, hold nothing that would keep a forgotten model from being collected
        return True


def _run(engine: Engine, job: Callable[[Engine], T], future: Future[T]) -> None:
    try:
        future.set_result(job(engine))
    except Exception as error:
        future.set_exception(error)
