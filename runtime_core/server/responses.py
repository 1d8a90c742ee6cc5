"""The response to a request for answers, from its admission to its last byte, streamed or not."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import anyio.to_thread
from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from runtime_core import Chunk, Error, Request, Result
from runtime_core.server.failures import Failure
from runtime_core.server.service import Service
from runtime_core.server.tasks import DISCONNECTED, first_of, wait_for_disconnect

Json = dict[str, Any]

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_PACE_SECONDS = 0.05  # between an answer's writes, each of which takes half a millisecond from the engine's cores
READER_SECONDS = 120  # how long a client may stop reading; its answer is held in memory meanwhile
KEEP_ALIVE_SECONDS = 10  # of silence in a stream, as during a long prefill, after which it sends a comment


class ResponseFormatter(ABC):
    """Writes answers in the JSON of one route."""

    requests: Sequence[Request]  # one for each answer; `GenerationResponse` sets it before it calls a method
    names_events = False  # whether each event's `type` is also sent as its name
    reports_progress = False  # whether a stream has `progress_events`
    stream_type = b"text/event-stream; charset=utf-8"

    @abstractmethod
    def whole(self, results: list[Result]) -> Any:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> Iterable[Json]:
        """Return the stream's events for the next chunk of answer number `index`."""

    def progress_events(self, index: int, progress: Mapping[str, object]) -> Iterable[Json]:
        """Return the events that tell how much of that answer's prompt is computed."""
        return ()

    def last_events(self, results: list[Result]) -> Iterable[Json | str]:
        """Return the events that end the stream, once every answer has finished."""
        return ()

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        """Return the events that end a stream which has begun, and then failed."""
        return [failure.body()]

    def encode(self, events: Iterable[Json | str]) -> bytes:
        return encode_events(events, named=self.names_events)

    def keep_alive(self) -> bytes:
        """Return a piece of the stream that adds nothing to the answer."""
        return b": keep-alive\n\n"


class GenerationResponse(Response):
    """Generates an answer for each prompt as the response is sent. A disconnect or a failure cancels them all."""

    def __init__(
        self,
        service: Service,
        prompts: Sequence[Any],
        options: Mapping[str, Any],
        formatter: ResponseFormatter,
        *,
        stream: bool,
    ) -> None:
        super().__init__()
        self._service = service
        self._prompts = prompts
        self._options = options
        self._formatter = formatter
        self._streams = stream
        self._has_begun = False  # whether a stream's status and headers have been sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._arrival = time.perf_counter()
        outcome = await first_of(self._answer, self._service.watch, lambda: wait_for_disconnect(receive))
        failure = Failure.from_error(outcome) if isinstance(outcome, Exception) else None
        if failure or outcome is DISCONNECTED:
            self._service.metrics.count_unfinished(failure.status if failure else None)
        with anyio.move_on_after(READER_SECONDS):
            if self._has_begun:
                await self._write(self._formatter.failure_events(failure) if failure else [], last=True)
            elif failure:
                await failure.response(scope)(scope, receive, send)
            elif outcome is not DISCONNECTED:
                await outcome(scope, receive, send)

    async def _answer(self) -> Any:
        """Run the requests, and either stream their answers or return the response that holds them."""
        async with self._service.running(self._prompts, self._options) as requests:
            self._formatter.requests = requests
            if not self._streams:
                results = [self._record(await request) for request in requests]
                # The body is built in a thread, since log-probabilities can make it large.
                return await anyio.to_thread.run_sync(lambda: JSONResponse(self._formatter.whole(results)))
            try:
                await self._stream(requests)
            except TimeoutError:
                raise Failure(408, f"the stream went unread for {READER_SECONDS} s", remedy="ask again") from None

    async def _stream(self, requests: list[Request]) -> None:
        """Stream the answers. The headers wait for the first write, so that an earlier failure gets its own status."""
        arrived: asyncio.Queue[tuple[int, list[Chunk] | Mapping[str, object]] | Error] = asyncio.Queue()

        async def follow(index: int) -> None:
            try:
                if self._formatter.reports_progress:
                    async for progress in requests[index].prompt_progress():
                        arrived.put_nowait((index, progress))
                async for chunks in requests[index].paced(_PACE_SECONDS):
                    arrived.put_nowait((index, chunks))
                self._record(requests[index].result())
            except Error as error:
                arrived.put_nowait(error)

        followers = [asyncio.create_task(follow(index)) for index in range(len(requests))]
        unfinished = len(requests)
        try:
            while unfinished:
                entry = None
                with anyio.move_on_after(KEEP_ALIVE_SECONDS):
                    entry = await arrived.get()
                if entry is None:
                    await self._write_bytes(self._formatter.keep_alive())
                    continue
                if isinstance(entry, Error):
                    raise entry
                index, news = entry
                if isinstance(news, list):
                    unfinished -= bool(news[-1].finish_reason)
                    await self._write([event for chunk in news for event in self._formatter.events(index, chunk)])
                else:
                    await self._write(self._formatter.progress_events(index, news))
            await self._write(self._formatter.last_events([request.result() for request in requests]))
        finally:
            for follower in followers:
                follower.cancel()

    async def _write(self, events: Iterable[Json | str], *, last: bool = False) -> None:
        await self._write_bytes(self._formatter.encode(events), last=last)

    async def _write_bytes(self, body: bytes, *, last: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = [(b"content-type", self._formatter.stream_type), *_STREAM_HEADERS]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if body or last:
            with anyio.fail_after(None if last else READER_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    def _record(self, result: Result) -> Result:
        self._service.metrics.record(result, seconds=time.perf_counter() - self._arrival)
        return result


def encode_events(events: Iterable[Json | str], *, named: bool = False) -> bytes:
    """Encode server-sent events. JSON is escaped to ASCII, since some clients split lines at U+2028 and the like."""
    lines = []
    for event in events:
        if named and not isinstance(event, str):
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines).encode()


def encode_lines(events: Iterable[Json | str]) -> bytes:
    """Encode events as newline-delimited JSON."""
    return "".join(f"{json.dumps(event)}\n" for event in events).encode()
