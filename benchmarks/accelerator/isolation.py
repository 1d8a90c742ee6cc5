"""Keeps an object in a child process, since CUDA refuses all work in a process once a kernel has faulted there."""

import contextlib
import faulthandler
import logging
import logging.handlers
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from runtime_core import Error

PATIENCE_TO_START = 5  # times a call's, for loading and compiling


class Failure(Exception):
    """A call raised, crashed or hung. `detail` is its traceback, or the last that the process printed."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.detail = detail


class OutOfTime(Exception):
    """The deadline has come, which says nothing against the call."""


class Isolated(contextlib.AbstractContextManager):
    """Calls the methods of `make()` in a child process. After a `Failure`, the next call gets a fresh one.

    `deadline` is on the clock `time.monotonic`. `warn` is given each warning that runtime-core logs.
    """

    def __init__(self, make: Callable[[], Any], *, deadline: float, patience: float, warn: Callable[[str], None]):
        self._make = make
        self._deadline = deadline
        self.patience = patience
        self._warn = warn
        self._child: Child | None = None

    @property
    def running(self) -> bool:
        return self._child is not None

    def start(self) -> None:
        if not self.running:
            self._ask(None, (self._make,), PATIENCE_TO_START * self.patience)

    def call(self, method: str, *arguments: object, slow: bool = False) -> Any:
        """A `slow` call may take as long as a start."""
        self.start()
        return self._ask(method, arguments, (PATIENCE_TO_START if slow else 1) * self.patience)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str | None, arguments: tuple, patience: float) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        self._child = self._child or Child()
        try:
            result, warnings = self._child.ask(method, arguments, min(patience, left))
        except Failure:
            self.close()
            if time.monotonic() >= self._deadline:
                raise OutOfTime from None
            raise
        for warning in warnings:
            self._warn(warning)
        return result


class Child:
    """A process that holds one object. The method None makes it."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "stderr")
        self._log.touch()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log), daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, method: str | None, arguments: tuple, seconds: float) -> tuple[Any, list[str]]:
        try:
            self._pipe.send((method, arguments, seconds))
            if not self._pipe.poll(seconds):
                raise Failure(f"no answer in {seconds:.3g} s; if it is only slow, raise --patience", self._printed())
            failure, *answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            status = self._process.exitcode or 0
            how = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise Failure(f"the process ended with {how}", self._printed()) from None
        if failure:
            raise Failure(*failure)
        return tuple(answer)

    def kill(self) -> None:
        self._process.kill()
        self._process.join(10)  # a process that is stuck in the driver may never end
        self._pipe.close()
        self._folder.cleanup()

    def _printed(self) -> str:
        return self._log.read_text(errors="replace").partition("\nExtension modules:")[0][-3000:]


def _serve(pipe: Connection, log: Path) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), sys.stderr.fileno())
    faulthandler.enable()
    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("runtime_core").addHandler(warnings)
    held = None
    while True:
        try:
            method, arguments, seconds = pipe.recv()
        except EOFError:  # the parent was killed
            os._exit(1)
        faulthandler.dump_traceback_later(0.9 * seconds)  # to show where it hangs
        failure = result = None
        try:
            if method:
                result = getattr(held, method)(*arguments)
            else:
                held = arguments[0]()
        except Exception as error:
            if isinstance(error, Error):
                failure = (str(error), traceback.format_exc() if error.__cause__ else "")
            else:
                failure = (str(Error(f"{type(error).__name__}: {error}"))[:500], traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()
        pipe.send((failure, result, [record.getMessage() for record in warnings.buffer]))
        warnings.flush()
