"""A model behind the routes, with its health checks and the admission of requests."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import anyio.from_thread
import anyio.to_thread

from runtime_core import LLM, ClosedError, Request
from runtime_core.server.drain import Drain
from runtime_core.server.failures import Failure
from runtime_core.server.metrics import Metrics
from runtime_core.server.settings import Settings
from runtime_core.server.store import ResponseStore
from runtime_core.server.tasks import first_of, in_own_thread

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_ALTERNATIVES = 256  # log-probabilities a token, over all of a request's answers; they take much memory
_IMAGE_DATA = re.compile(r"(;base64,[^' ]{20})[^' ]+")  # of which a log needs only the start


class Service:
    """Holds one model for the routes, and admits requests while the queue has room.

    Requests are admitted only on the event loop. Any thread may set `model`, read `llm` or call `drain`.
    """

    def __init__(
        self,
        llm: LLM | None = None,
        settings: Settings | None = None,
        *,
        source: str | os.PathLike[str] | None = None,
        responses: ResponseStore | None = None,
        lora: Mapping[str, Any] | None = None,
    ) -> None:
        self.lora = lora  # the keyword of `LLM`, for a model that is loaded later
        self.model = llm  # None while it is not loaded
        self.source = source  # its file, folder or hub id, for the routes that describe it
        self.settings = settings or Settings()
        self.metrics = Metrics()
        self.responses = responses or ResponseStore()
        self._drain = Drain()
        self._live: set[Request] = set()
        self._arriving = 0  # answers that are admitted and not yet submitted
        self._stats: dict[str, Any] = {}

    @property
    def llm(self) -> LLM:
        """The model. Raises a 503 while it loads, when it has stopped or is stuck, and during a drain."""
        self._drain.refuse_new_work()
        return self._working_model()

    @property
    def adapter_names(self) -> list[str]:
        return list(self.model.adapters if self.model else self.lora or ())

    def called(self, name: object) -> "Service":
        """This service as a client sees it who gives that name as `model`, which may be an adapter's."""
        adapter = next((each for each in self.adapter_names if name in (each, f"{each}:latest")), None)
        return self if adapter is None else cast(Service, _WithAdapter(self, adapter))

    @property
    def has_stopped(self) -> bool:
        """Whether the model was loaded, and its engine has since been closed or has failed."""
        try:
            if self.model:
                self.model.busy_seconds()
        except ClosedError:
            return True
        return False

    def tokenize(self, text: str, *, what: str, param: str | None = None, add_special: bool = False) -> list[int]:
        """Tokenize a client's text, unless it is far longer than any prompt. That takes 200 times the text's memory."""
        llm = self.llm
        if len(text) > (most := max(2**20, 8 * llm.ctx_size)):
            raise Failure(400, f"{what} has more than {most} characters", remedy="send it in parts", param=param)
        return llm.tokenize(text, add_special=add_special)

    def log_prompts(self, prompts: Sequence[Any]) -> None:
        if self.settings.log_prompts:
            log.info("prompts: %s", _IMAGE_DATA.sub(r"\1...", ascii(prompts)))

    def drain(self, seconds: float) -> None:
        """Refuse new requests from now on, and end the running ones after `seconds`."""
        self._drain.begin(seconds)

    async def watch(self) -> None:
        """Run beside an answer, and raise once the engine has stopped or is stuck, or the drain's time is up."""
        while True:
            self._drain.end_late_work()
            self._working_model()
            await anyio.sleep(min(1, self.settings.stall_seconds))

    def _working_model(self) -> LLM:
        if self.model is None:
            raise Failure(503, "the model is loading", remedy="try again shortly")
        try:
            seconds = self.model.busy_seconds()
        except ClosedError as error:
            raise Failure(503, error.cause, remedy=error.remedy) from None
        if seconds > self.settings.stall_seconds:
            raise Failure(
                503, f"a step has run for {seconds:.0f} s", remedy="restart the server, or raise --stall-seconds"
            )
        return self.model

    @contextlib.asynccontextmanager
    async def running(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> AsyncIterator[list[Request]]:
        """Submit a request for every prompt, or refuse them all. Leaving the block cancels those that are unfinished.

        A finished request no longer counts against the queue, even if its client is still reading. So a slow client
        cannot keep others out.
        """
        llm = self.llm
        requests: list[Request] = []
        self._check_room(len(prompts), llm.max_sequences + self.settings.max_queue)
        if len(prompts) * (options.get("logprobs") or 0) > _MAX_ALTERNATIVES:
            raise Failure(
                400, f"the answers would list over {_MAX_ALTERNATIVES} alternatives a token", remedy="ask for fewer"
            )
        self.log_prompts(prompts)
        self._arriving += len(prompts)
        try:
            # Templates, tokenizers and grammars take time, so they run in a thread. It is awaited even if cancelled.
            try:
                await anyio.to_thread.run_sync(_submit, llm, prompts, options, requests)
            finally:
                self._arriving -= len(prompts)
                self._live.update(requests)
            yield requests
        finally:
            self._live.difference_update(requests)
            for request in requests:
                request.cancel()

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a call that waits for the model and generates nothing, such as `LLM.embed`, in one place of the queue."""
        self._check_room(1, self.llm.max_sequences + self.settings.max_queue)
        self._arriving += 1
        try:
            outcome = await first_of(lambda: in_own_thread(function, *arguments), self.watch)
        finally:
            self._arriving -= 1
        if isinstance(outcome, Exception):
            raise outcome
        return cast(T, outcome)

    async def stats(self) -> dict[str, Any]:
        """Return the engine's counters, or the last ones if it has stopped."""
        with contextlib.suppress(ClosedError):
            if self.model:
                submitted = list(self._live)
                stats = await asyncio.to_thread(self.model.live_stats)
                # The engine learns of a request only between steps.
                running, waiting = stats["requests"]["running"], stats["requests"]["waiting"]
                unfinished = sum(not request.done() for request in submitted)
                self._stats = stats | {"requests": {"running": running, "waiting": max(waiting, unfinished - running)}}
        return self._stats if self.model else {}

    def _check_room(self, count: int, places: int) -> None:
        if count > places:
            raise Failure(
                400, f"the request asks for {count} answers, and {places} fit", remedy="ask for fewer at a time"
            )
        if count + self._arriving + sum(not request.done() for request in self._live) > places:
            raise Failure(429, f"the queue of {places} answers is full", remedy="try again shortly", code="queue_full")


class _WithAdapter:
    """A `Service` under an adapter's name, with that adapter as its default. All else is the service's own."""

    def __init__(self, service: Service, adapter: str) -> None:
        self._service = service
        defaults = {**service.settings.defaults, "lora": adapter}
        self.settings = dataclasses.replace(service.settings, name=adapter, defaults=defaults)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._service, name)


def _submit(llm: LLM, prompts: Sequence[Any], options: Any, requests: list[Request]) -> None:
    seed = options.get("seed")
    for index, prompt in enumerate(prompts):  # each with a seed of its own, or the choices would be the same
        anyio.from_thread.check_cancelled()
        own_seed = None if seed is None else (seed + index) % 2**64
        requests.append(llm.submit(prompt, **options | {"seed": own_seed}))
