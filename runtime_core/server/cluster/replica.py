"""A replica: one copy of the model, or of each model, in a Ray actor, which answers with the single server's routes."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any

import psutil
import ray
from ray import serve
from starlette.types import Message, Scope

from runtime_core import LLM, Error
from runtime_core.server import Models, Service, Settings, create_app
from runtime_core.server.catalog import Catalog
from runtime_core.server.loader import Sources
from runtime_core.server.metrics import as_text
from runtime_core.server.responses import Json
from runtime_core.server.routes import status


class Replica:
    def __init__(self, model: str | Sources, options: Mapping[str, Any], settings: Settings, log_level: int) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        log = _start_logging(log_level)
        share = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
        self._threads = options.get("threads") or share
        options = {**options, "threads": self._threads}
        try:
            if isinstance(model, Mapping):
                self._app = create_app(Models(model, options, settings))
            else:
                self._app = create_app(Service(LLM(model, **options), settings, source=model))
        except Error as error:
            log.error("%s", error)
            raise
        self._catalog: Catalog = self._app.state.catalog

    async def respond(self, scope: Scope, body: bytes, *, prefixes: list[int]) -> AsyncIterator[Message]:
        """Yield a receipt at once, and then the reply's ASGI messages. Only `PrefixRouter` reads `prefixes`."""
        yield {"type": "receipt"}
        unread: list[Message] = [{"type": "http.request", "body": body}]
        sent = asyncio.Queue[Message | None]()
        is_over = asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await is_over.wait()
            return {"type": "http.disconnect"}

        task = asyncio.create_task(self._app(scope, receive, sent.put))
        task.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                yield message
        finally:
            is_over.set()  # to the application, a cancelled call looks like a client's disconnect
            await asyncio.gather(task, return_exceptions=True)  # the application has logged its own failure

    async def check_health(self) -> None:
        """Raise if /health would fail. Ray replaces a replica for which this keeps raising."""
        self._catalog.check_health()

    async def stats(self, model: str | None = None) -> tuple[str, Json]:
        place = {"node": ray.util.get_node_ip_address(), "pid": psutil.Process().pid}
        return self._name, await status.stats(self._catalog, model) | place | {"threads": self._threads}

    async def metrics(self) -> tuple[str, str]:
        return self._name, as_text(await self._catalog.metrics()).decode()

    def __del__(self) -> None:
        """Close the models. Ray calls this after the drain, and also when the model did not load."""
        if hasattr(self, "_catalog"):
            self._catalog.close()


def _start_logging(level: int) -> logging.Logger:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    log = logging.getLogger("runtime_core")
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level)
    logging.getLogger("runtime_core.server").setLevel(min(level, logging.INFO))
    return log
