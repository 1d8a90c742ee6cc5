"""Several models in one server, which are loaded when they are asked for and unloaded to make room."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import anyio
from prometheus_client.core import Metric
from starlette.types import Receive

from runtime_core import OutOfMemory
from runtime_core.options import defaults
from runtime_core.server.catalog import Catalog, State
from runtime_core.server.drain import Drain
from runtime_core.server.failures import Failure
from runtime_core.server.fit import fits_now
from runtime_core.server.loader import Loader, Sources, check_models, load_failure
from runtime_core.server.metrics import LoadMetrics
from runtime_core.server.service import Service
from runtime_core.server.settings import Settings
from runtime_core.server.store import ResponseStore
from runtime_core.server.tasks import DISCONNECTED, first_of, in_own_thread, wait_for_disconnect

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10  # for a busy model to fall idle, before its new requests are held back so that it does
RETRY_SECONDS = 30  # before a model that failed to load is tried again, since each try may unload others


class _Stay:
    """A model's time in memory, from the request that asks for it until it is unloaded."""

    loading: asyncio.Task[Failure | None]

    def __init__(self, service: Service, keep: float) -> None:
        self.service = service
        self.name = service.settings.name
        self.keep = keep  # seconds of idleness after which it ends
        self.users = 0  # requests in flight, with those that wait for the load
        self.last_used = time.monotonic()
        self.expiry: asyncio.Task[None] | None = None

    def cancel_expiry(self) -> None:
        if self.expiry:
            self.expiry.cancel()
            self.expiry = None


class Models(Catalog):
    """The models in `sources`, each loaded by its first request, with `options` as the keywords of `LLM`.

    The adapters in `lora` belong to the first model.

    One model is loaded or unloaded at a time, so that each load sees what memory the others have left. `drain` and
    `close` may be called from any thread, and the other methods only on the event loop.
    """

    def __init__(
        self, sources: Sources, options: Mapping[str, Any] | None = None, settings: Settings | None = None
    ) -> None:
        settings = settings or Settings()
        check_models(sources, options or {})
        responses = ResponseStore()
        options = dict(options or {})
        lora, sampling = options.pop("lora", None), settings.defaults
        services = []
        for name, source in sources.items():
            own = dataclasses.replace(settings, name=name, defaults=sampling)
            services.append(Service(None, own, source=source, responses=responses, lora=lora))
            lora, sampling = None, {key: value for key, value in sampling.items() if key != "lora"}
        super().__init__(services, settings, responses)
        self._options = options
        self._loader = Loader(self._options)
        self._open: dict[str, _Stay] = {}  # those that a new request joins
        self._loaded: dict[str, _Stay] = {}  # those in memory
        self._failures: dict[str, tuple[float, Failure]] = {}  # with the time of each
        self._turn = asyncio.Lock()
        self._fell_idle = asyncio.Event()
        self._drain = Drain()
        self._metrics = LoadMetrics(self.services)

    def __enter__(self) -> "Models":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Unload every model. A load that is under way is finished first."""
        self._loader.close()
        super().close()

    def state(self, service: Service) -> State:
        name = service.settings.name
        if name in self._loaded:
            return "loaded"
        return "loading" if name in self._open else "failed" if name in self._failures else "unloaded"

    def seconds_left(self, service: Service) -> float:
        stay = self._loaded[service.settings.name]
        return stay.keep if stay.users else max(0, stay.last_used + stay.keep - time.monotonic())

    @contextlib.asynccontextmanager
    async def using(self, service: Service, receive: Receive, keep: float | None = None) -> AsyncIterator[None]:
        self._drain.refuse_new_work()
        stay = self._stay_of(service)
        stay.keep = stay.keep if keep is None else keep
        stay.users += 1
        stay.cancel_expiry()
        try:
            if not stay.loading.done():
                await self._wait_for_load(stay, receive)
            yield
        finally:
            stay.users -= 1
            stay.last_used = time.monotonic()
            self._rest(stay)

    async def unload(self, service: Service) -> None:
        if stay := self._open.get(service.settings.name):
            stay.keep = 0
            self._rest(stay)
            if stay.expiry:
                await asyncio.wait([stay.expiry])

    def check_health(self) -> None:
        """A model that failed or stopped is loaded again by its next request, so only a stuck one counts."""
        self._drain.refuse_new_work()
        for stay in self._loaded.values():
            if not stay.service.has_stopped:
                stay.service.llm  # noqa: B018  (reading it raises the 503)

    def drain(self, seconds: float) -> None:
        self._drain.begin(seconds)
        super().drain(seconds)

    async def metrics(self) -> list[Metric]:
        return [*await super().metrics(), *self._metrics.families(self._loaded)]

    def _stay_of(self, service: Service) -> _Stay:
        name = service.settings.name
        stay = self._open.get(name)
        if stay and not (stay.loading.done() and service.has_stopped):
            return stay
        when, failure = self._failures.get(name, (0, None))
        if failure and time.monotonic() < when + RETRY_SECONDS:
            raise failure.copy()
        stay = self._open[name] = _Stay(service, self.settings.idle_seconds or math.inf)
        stay.loading = asyncio.create_task(self._load_in_turn(stay))
        return stay

    async def _wait_for_load(self, stay: _Stay, receive: Receive) -> None:
        places = self._options.get("max_sequences", defaults.MAX_SEQUENCES) + self.settings.max_queue
        if stay.users > places:
            cause = f"{places} requests already wait for {stay.name} to load"
            raise Failure(429, cause, remedy="try again shortly", code="queue_full")
        outcome = await first_of(
            lambda: asyncio.shield(stay.loading), self._watch_drain, lambda: wait_for_disconnect(receive)
        )
        if outcome is None:
            return
        if outcome is DISCONNECTED:
            stay.service.metrics.count_unfinished(None)
            raise Failure(499, "the client left while the model was loading")
        failure = Failure.from_error(outcome)
        stay.service.metrics.count_unfinished(failure.status)
        raise failure.copy()

    async def _watch_drain(self) -> None:
        while True:
            self._drain.refuse_new_work()
            await anyio.sleep(1)

    async def _load_in_turn(self, stay: _Stay) -> Failure | None:
        async with self._turn:
            try:
                await self._load(stay)
            except Exception as error:
                failure = load_failure(stay.service, error)
                self._failures[stay.name] = time.monotonic(), failure
                self._metrics.failures.labels(stay.name).inc()
                return failure
            finally:
                if self._loaded.get(stay.name) is not stay:
                    del self._open[stay.name]
        return None

    async def _load(self, stay: _Stay) -> None:
        """Make room and load the model, unless every request for it has left by then."""
        if stopped := self._loaded.get(stay.name):
            await self._unload(stopped)
        lacked_memory = False
        while stay.users:
            if self._loaded and (lacked_memory or not await self._has_room(stay.service)):
                if victim := await self._least_needed(stay):
                    await self._unload(victim)
                lacked_memory = False
                continue
            started = time.monotonic()
            try:
                device = await in_own_thread(self._loader.load, stay.service)
            except OutOfMemory:  # the estimate leaves out drafts and towers, and other programs take memory too
                if not self._loaded:
                    raise
                lacked_memory = True
                continue
            log.info("loaded %s on %s in %.1f s", stay.name, device, time.monotonic() - started)
            self._loaded[stay.name] = stay
            self._failures.pop(stay.name, None)
            self._metrics.loads.labels(stay.name).inc()
            return self._rest(stay)

    async def _has_room(self, service: Service) -> bool:
        """The headers are read even if too many models are loaded, so that a damaged file unloads none of them."""
        fits = await in_own_thread(fits_now, service.source, self._options)
        return fits and len(self._loaded) < (self.settings.models_max or math.inf)

    async def _least_needed(self, newcomer: _Stay) -> _Stay | None:
        """The least recently used model that is idle, or if none falls idle, of all. None if no room is needed now."""
        with anyio.move_on_after(PATIENCE_SECONDS):
            while newcomer.users and all(stay.users for stay in self._loaded.values()):
                await self._next_idleness()
        if not newcomer.users:
            return None
        return min(self._loaded.values(), key=lambda stay: (stay.users > 0, stay.last_used))

    async def _unload(self, stay: _Stay) -> None:
        """Let the model's requests finish, and close it. Those that come meanwhile wait for it to be loaded again."""
        if self._open.get(stay.name) is stay:
            del self._open[stay.name]
        stay.cancel_expiry()
        while stay.users:
            await self._next_idleness()
        del self._loaded[stay.name]
        llm, stay.service.model = stay.service.model, None
        assert llm is not None
        with anyio.move_on_after(self.settings.stall_seconds) as wait:
            await in_own_thread(llm.close)
        if wait.cancelled_caught:
            log.error("%s is stuck, and keeps its memory until its step ends", stay.name)
        else:
            log.info("unloaded %s", stay.name)

    async def _next_idleness(self) -> None:
        self._fell_idle.clear()
        await self._fell_idle.wait()

    def _rest(self, stay: _Stay) -> None:
        """If the model has no request, tell whoever waits for its room, and start counting its idle time."""
        if stay.users:
            return
        self._fell_idle.set()
        stay.cancel_expiry()
        if stay.keep < math.inf and self._loaded.get(stay.name) is stay is self._open.get(stay.name):
            stay.expiry = asyncio.create_task(self._expire(stay))

    async def _expire(self, stay: _Stay) -> None:
        await asyncio.sleep(stay.keep)
        async with self._turn:
            stay.expiry = None  # from here on, no request can call it off
            await self._unload(stay)
