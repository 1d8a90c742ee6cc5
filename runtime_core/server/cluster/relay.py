"""Passes an HTTP request to a replica. If the replica is lost, the client still gets a well-formed error."""

import contextlib
from collections.abc import Awaitable, Callable

import anyio
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from runtime_core.server.cluster.affinity import prefixes_of
from runtime_core.server.failures import Failure, is_for_ollama
from runtime_core.server.responses import READER_SECONDS, encode_events, encode_lines
from runtime_core.server.tasks import first_of, wait_for_disconnect

RAY_ERRORS = (RayError, RayServeException)
RECEIPT_SECONDS = 10  # for a replica to take a request; Ray itself would wait for ever

_PASSED_ON = ("type", "method", "path", "root_path", "query_string")  # no headers, so no key goes through Ray


class Relay:
    def __init__(self, replicas: DeploymentHandle, scope: Scope, receive: Receive, send: Send) -> None:
        self._respond = replicas.options(method_name="respond", stream=True)
        self._scope = scope
        self._receive = receive
        self._send = send
        self._has_begun = False

    async def run(self, watch: Callable[[], Awaitable[None]]) -> Failure | None:
        """Relay the request until it ends or `watch` raises. Return the failure that the relay itself sent, if any."""
        body = await Request(self._scope, self._receive).body()
        outcome = await first_of(lambda: self._answer(body), watch, lambda: wait_for_disconnect(self._receive))
        if not isinstance(outcome, Exception):
            return None
        failure = Failure.from_error(outcome)
        with anyio.move_on_after(READER_SECONDS):
            if self._has_begun:  # only a stream has more than one piece, and each piece is whole events
                is_lines = is_for_ollama(self._scope)
                last = encode_lines([{"error": str(failure)}]) if is_lines else encode_events([failure.body()])
                await self._send({"type": "http.response.body", "body": last})
            else:
                await failure.response(self._scope)(self._scope, self._receive, self._send)
        return failure

    async def _answer(self, body: bytes) -> None:
        prefixes = await anyio.to_thread.run_sync(prefixes_of, body) if self._scope["method"] == "POST" else []
        try:
            if not await self._ask(body, prefixes, may_retry=bool(prefixes)):
                await self._ask(body, [], may_retry=False)  # the least busy replica may have room
        except RAY_ERRORS as error:
            cause = f"the replica was lost before the answer was finished ({type(error).__name__})"
            raise Failure(503, cause, remedy="ask again", code="replica_lost") from None

    async def _ask(self, body: bytes, prefixes: list[int], *, may_retry: bool) -> bool:
        """Relay one replica's reply. With `may_retry`, send nothing and return False if its queue is full."""
        scope: Scope = {name: self._scope[name] for name in _PASSED_ON} | {"headers": []}
        messages = self._respond.remote(scope, body, prefixes=prefixes)
        try:
            with anyio.move_on_after(RECEIPT_SECONDS) as wait:
                await anext(messages)  # the receipt
            if wait.cancelled_caught:
                raise Failure(503, "no replica is ready", remedy="try again shortly")
            start = await anext(messages)
            if start["status"] == 429 and may_retry:
                return False
            async for message in messages:
                with anyio.move_on_after(READER_SECONDS) as wait:
                    if not self._has_begun:  # held back until now, so that a failure could still have its status
                        self._has_begun = True
                        await self._send(start)
                    await self._send(message)
                if wait.cancelled_caught:
                    raise Failure(408, f"the stream went unread for {READER_SECONDS} s", remedy="ask again")
                if not message.get("more_body"):
                    break
            return True
        finally:
            with contextlib.suppress(*RAY_ERRORS):
                messages.cancel()
