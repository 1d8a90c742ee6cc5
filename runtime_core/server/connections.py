"""Keeps connections that send nothing from using up the process's file descriptors."""

import asyncio
import errno
import logging
import math
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

HEADER_SECONDS = 10
_REPEAT_SECONDS = 60


class TimedProtocol(H11Protocol):
    """Closes a connection whose request's headers are late. Uvicorn times only the wait between two requests."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_the_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_the_headers()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_timing()
        super().connection_lost(error)

    def _time_the_headers(self) -> None:
        if self.conn.their_state is not h11.IDLE:
            self._stop_timing()
        elif self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _stop_timing(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


class LoopErrors:
    """An event loop's exception handler. asyncio would log a traceback for each connection that it cannot accept."""

    def __init__(self) -> None:
        self._last_warning = -math.inf

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if getattr(context.get("exception"), "errno", None) not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
        elif time.monotonic() > self._last_warning + _REPEAT_SECONDS:
            self._last_warning = time.monotonic()
            log.warning("new connections wait, since too many files are open; raise the limit with `ulimit -n`")
