"""The HTTP application that clients reach, in front of the replicas."""

import asyncio
import contextlib
import logging
from typing import Any

import anyio
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, Counter
from prometheus_client.core import GaugeMetricFamily
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from runtime_core.server.app import add_page_and_guards
from runtime_core.server.cluster.relay import RAY_ERRORS, RECEIPT_SECONDS, Relay
from runtime_core.server.cluster.totals import merged_metrics, merged_stats
from runtime_core.server.drain import Drain
from runtime_core.server.failures import Failure
from runtime_core.server.responses import Json
from runtime_core.server.settings import Settings

log = logging.getLogger(__name__)


class Frontend:
    """Guards every request, answers /health, /stats and /metrics for all the replicas, and relays the rest to one.

    Any thread may set `replicas` or call `drain`.
    """

    def __init__(self, replicas: DeploymentHandle | None, settings: Settings) -> None:
        self.replicas = replicas
        self._drain = Drain()
        self._failures = Counter("runtime_core_relay_failures", "Requests that no replica finished", registry=None)
        self.app = FastAPI(openapi_url=None, telemetry={"auto_configure": False})
        own = {"/health": self._health, "/v1/health": self._health, "/stats": self._stats, "/metrics": self._metrics}
        for path, route in own.items():
            self.app.add_api_route(path, route)
        add_page_and_guards(self.app, settings).mount("/", self._relay)

    def drain(self, seconds: float) -> None:
        self._drain.begin(seconds)

    def _ready_replicas(self) -> DeploymentHandle:
        self._drain.refuse_new_work()
        if self.replicas is None:
            raise Failure(503, "the model is loading", remedy="try again shortly")
        return self.replicas

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        if failure := await Relay(self._ready_replicas(), scope, receive, send).run(self._watch):
            self._failures.inc()
            log.warning("%s", failure)

    async def _watch(self) -> None:
        while True:
            self._drain.end_late_work()
            await anyio.sleep(1)

    async def _health(self) -> Json:
        replicas = self._ready_replicas()
        if not (await _is_one_healthy(replicas) or await _ask_all(replicas, "check_health")):
            raise Failure(503, "no replica is ready", remedy="try again shortly")
        return {"status": "ok"}

    async def _stats(self, model: str | None = None) -> Json:
        if not (replies := await _ask_all(self._ready_replicas(), "stats", model)):
            if model and await _ask_all(self._ready_replicas(), "stats"):
                raise Failure(404, f"there is no model {model!r:.100}", remedy="/v1/models lists them", param="model")
            raise Failure(503, "no replica is ready", remedy="try again shortly")
        return merged_stats(dict(replies))

    async def _metrics(self) -> Response:
        replies = await _ask_all(self.replicas, "metrics") if self.replicas else []
        count = GaugeMetricFamily("runtime_core_replicas", "Replicas that answered this scrape", len(replies))
        text = await asyncio.to_thread(merged_metrics, dict(replies), [count, *self._failures.collect()])
        return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _is_one_healthy(replicas: DeploymentHandle) -> bool:
    """Ask only the least busy replica. This is tried first, since asking all of them waits for any that has frozen."""
    reply = replicas.check_health.remote()
    with contextlib.suppress(*RAY_ERRORS):
        with anyio.move_on_after(1):
            await reply
            return True
        reply.cancel()
    return False


async def _ask_all(replicas: DeploymentHandle, method: str, *arguments: Any) -> list[Any]:
    """Call a method of every replica, and return the replies of those that succeed."""
    try:
        calls = replicas.broadcast(method, *arguments)
        replies = await calls.results_async(timeout_s=RECEIPT_SECONDS, return_exceptions=True)
    except (TimeoutError, *RAY_ERRORS):
        return []
    return [reply for reply in replies if not isinstance(reply, BaseException)]
