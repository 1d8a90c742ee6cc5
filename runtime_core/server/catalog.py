"""The models that a server answers for, by name."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Literal

from prometheus_client.core import Metric
from starlette.types import Receive

from runtime_core.server.description import Description, describe
from runtime_core.server.failures import Failure
from runtime_core.server.metrics import labelled, process_metrics
from runtime_core.server.service import Service
from runtime_core.server.settings import Settings
from runtime_core.server.store import ResponseStore

State = Literal["unloaded", "loading", "loaded", "failed"]

_MOST_NAMES_QUOTED = 50


class Catalog:
    """Has a `Service` for each model. Here their owner loads them, and in the subclass `Models` requests do."""

    def __init__(self, services: Iterable[Service], settings: Settings, responses: ResponseStore) -> None:
        self.services = {service.settings.name: service for service in services}
        self.settings = settings
        self.responses = responses  # one store, so that a conversation can go on with another model
        self._options: Mapping[str, Any] = {}  # the keywords of `LLM`, where the catalog loads the models itself

    def names(self) -> dict[str, Service]:
        """Every name that a client may give as `model`, with its service. A model's adapters follow it."""
        return {name: each for own, each in self.services.items() for name in (own, *each.adapter_names)}

    def find(self, name: object) -> Service:
        """Return the model that a client means. Its text is only looked up, and is never used as a path."""
        if len(self.services) == 1:
            return next(iter(self.services.values()))
        services = self.names()
        if isinstance(name, str):
            for spelling in (name, name.removesuffix(":latest")):  # a tag that Ollama's clients add
                if spelling in services:
                    return services[spelling]
        names = list(services)
        remedy = f"use one of {', '.join(names[:_MOST_NAMES_QUOTED])}"
        remedy += ", or another from /v1/models" * (len(names) > _MOST_NAMES_QUOTED)
        if not name or not isinstance(name, str):
            raise Failure(400, "the request names no model, and there are several", remedy=remedy, param="model")
        raise Failure(404, f"there is no model {name!r:.100}", remedy=remedy, param="model", code="model_not_found")

    def describe(self, service: Service) -> Description:
        """This may read the model's headers, so call it in a thread."""
        return describe(service, self._options)

    def state(self, service: Service) -> State:
        return "loaded" if service.model else "loading"

    def seconds_left(self, service: Service) -> float:
        """How long a loaded model stays if no further request comes."""
        return math.inf

    @contextlib.asynccontextmanager
    async def using(self, service: Service, receive: Receive, keep: float | None = None) -> AsyncIterator[None]:
        """Have the model loaded during the block, and for `keep` seconds more. `receive` tells of a disconnect."""
        if keep == 0:
            await self.unload(service)
        yield

    async def unload(self, service: Service) -> None:
        """Unload the model now, or else when its last request ends."""
        remedy = "leave it out, or start the server with --idle-seconds"
        raise Failure(
            400, "keep_alive is 0, and this server never unloads its model", remedy=remedy, param="keep_alive"
        )

    def check_health(self) -> None:
        """Raise a 503 if the server cannot take work."""
        for service in self.services.values():
            service.llm  # noqa: B018  (reading it raises the 503)

    def drain(self, seconds: float) -> None:
        for service in self.services.values():
            service.drain(seconds)

    def close(self) -> None:
        for service in self.services.values():
            if llm := service.model:
                llm.close()

    async def metrics(self) -> list[Metric]:
        """The process's metrics, and each model's with the label `model`."""
        by_model = {name: each.metrics.families(await each.stats()) for name, each in self.services.items()}
        return [*process_metrics(), *labelled("model", by_model)]
