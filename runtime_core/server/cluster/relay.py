"""One HTTP request, passed to a replica. Whatever becomes of that replica, the reply ends properly."""

import contextlib
from collections.abc import Awaitable, Callable

import anyio
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from runtime_core.server.cluster.affinity import prefixes_of
from runtime_core.server.failures import Failure
from runtime_core.server.responses import READER_SECONDS, disconnect, encode_events, first_of

RAY_ERRORS = (RayError, RayServeException)
RECEIPT_SECONDS = 10  # Ray itself would wait for ever for a replica

_PASSED_ON = ("type", "method", "path", "root_path", "query_string")  # no headers, so no key goes through Ray


class Relay:
    def __init__(self, replicas: DeploymentHandle, scope: Scope, receive: Receive, send: Send) -> None:
        self._respond = replicas.options(method_name="respond", stream=True)
        self._scope, self._receive, self._send = scope, receive, send
        self._has_begun = False

    async def run(self, watch: Callable[[], Awaitable[None]]) -> Failure | None:
        """Returns the failure that it reported in the replica's place, if any."""
        body = await Request(self._scope, self._receive).body()
        outcome = await first_of(lambda: self._answer(body), watch, lambda: disconnect(self._receive))
        if not isinstance(outcome, Exception):
            return None
        failure = Failure.of(outcome)
        with anyio.move_on_after(READER_SECONDS):
            if self._has_begun:  # only a stream has more than one piece, and each piece is whole events
                await self._send({"type": "http.response.body", "body": encode_events([failure.body()])})
            else:
                await failure.response()(self._scope, self._receive, self._send)
        return failure

    async def _answer(self, body: bytes) -> None:
        prefixes = await anyio.to_thread.run_sync(prefixes_of, body) if self._scope["method"] == "POST" else []
        try:
            if not await self._ask(body, prefixes, may_retry=bool(prefixes)):
                await self._ask(body, [], may_retry=False)  # the least busy replica may have room
        except RAY_ERRORS as error:
            cause = f"the replica was lost before the answer was finished ({type(error).__name__})"
            raise Failure(503, f"{cause}; ask again", code="replica_lost") from None

    async def _ask(self, body: bytes, prefixes: list[int], *, may_retry: bool) -> bool:
        """False if the replica's queue was full, and the client has not been told."""
        scope: Scope = {name: self._scope[name] for name in _PASSED_ON} | {"headers": []}
        messages = self._respond.remote(scope, body, prefixes=prefixes)
        try:
            with anyio.move_on_after(RECEIPT_SECONDS) as wait:
                await anext(messages)
            if wait.cancelled_caught:
                raise Failure(503, "no replica is ready; try again shortly")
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
                    raise Failure(408, f"the stream went unread for {READER_SECONDS} s; ask again")
                if not message.get("more_body"):
                    break
            return True
        finally:
            with contextlib.suppress(*RAY_ERRORS):
                messages.cancel()
