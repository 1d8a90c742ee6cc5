"""Leaves a line in the log for each request."""

import json
import logging
import time
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

_POLLED = ("/health", "/stats", "/metrics", "/page/markdown", "/page/models")  # by probes and the chat page


class AccessLog:
    """The middleware that logs a request's arrival time, route, status and duration, and a refusal's message."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        arrival, started = time.strftime("%Y-%m-%d %H:%M:%S"), time.perf_counter()
        status, complaint = 0, ""

        async def watch(message: Message) -> None:
            nonlocal status, complaint
            status = message.get("status", status)
            if status >= 400 and message.get("body"):
                with suppress(ValueError, LookupError, TypeError):
                    error = json.loads(message["body"])["error"]
                    complaint = f": {error if isinstance(error, str) else error['message']!a:.400}"
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status = status or 500  # which the outermost handler sends
            raise
        finally:
            level = logging.DEBUG if status == 200 and scope["path"].endswith(_POLLED) else logging.INFO
            request = f"{scope['method']:.10} {scope['path']!a:.100}"
            outcome = f"{status or 'disconnected'} in {time.perf_counter() - started:.2f} s{complaint}"
            log.log(level, "%s %s %s", arrival, request, outcome)
