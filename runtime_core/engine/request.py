"""The handle that a caller holds while an answer is generated, and the chunks and result that it delivers."""

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from runtime_core.answers import Reply
from runtime_core.errors import ClosedError, Error

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, best first


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The next part of an answer. Its text is empty while a character or a possible stop string is unfinished."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None  # set on the last chunk
    logprobs: list[TokenLogprobs] | None = None
    reply: Reply | None = None  # in a chat


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    token_ids: list[int]  # every token generated, the end token included
    finish_reason: FinishReason
    timings: dict[str, float]
    logprobs: list[TokenLogprobs] | None = None
    reply: Reply | None = None  # in a chat: the text, sorted into thinking, content and tool calls
    stop_string: str | None = None  # the one that ended it
    prompt_logprobs: list[TokenLogprobs] | None = None  # for each token of the prompt; the first one's is NaN


class PromptProgress(TypedDict):
    """How much of a prompt is computed, under llama-server's names."""

    total: int
    cache: int  # the tokens that came from the prefix cache
    processed: int  # those included
    time_ms: int  # since the request left the queue


_Event = Chunk | Error | PromptProgress


class Request:
    """An answer under way. Any thread may use it; each iteration yields all chunks from the first."""

    def __init__(self, cancel: Callable[[], None], prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self._cancel: Callable[[], None] | None = cancel
        self._lock = threading.RLock()  # collecting an abandoned iterator may take it at any moment
        self._events: list[_Event] = []
        self._listeners: tuple[Callable[[_Event], None], ...] = ()
        self._ended = threading.Event()
        self._outcome: Result | Error
        self._process = os.getpid()

    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> None:
        """End the answer after the current step. `result` then gives what was made, with the reason "cancelled"."""
        if cancel := self._cancel:
            cancel()

    def result(self, timeout: float | None = None) -> Result:
        self._refuse_after_fork()
        if not self._ended.wait(timeout):
            raise TimeoutError(f"the answer is not finished after {timeout} s; wait again, or cancel it")
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome

    def __iter__(self) -> Iterator[Chunk]:
        events: queue.SimpleQueue[Chunk | Error] = queue.SimpleQueue()
        with self._listening(events.put):
            while not (chunk := _chunk(events.get())).finish_reason:
                yield chunk
        yield chunk

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        async for chunks in self.paced(0):
            for chunk in chunks:
                yield chunk

    def __await__(self) -> Generator[Any, None, Result]:
        return self._awaited_result().__await__()

    async def paced(self, seconds: float) -> AsyncIterator[list[Chunk]]:
        """Yield the new chunks in lists, at most once in so many seconds. The last list comes at once."""
        import asyncio  # slow to import, and already loaded for whoever gets here

        loop = asyncio.get_running_loop()
        news = asyncio.Event()
        resting = False
        events: deque[Chunk | Error] = deque()

        def deliver(event: Chunk | Error) -> None:
            events.append(event)
            if not resting or self.done():
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(news.set)

        def end_the_rest() -> None:
            nonlocal resting
            resting = False
            news.set()

        with self._listening(deliver), contextlib.ExitStack() as alarm:
            while True:
                while not events or (resting and not self.done()):
                    await news.wait()
                    news.clear()
                alarm.close()
                resting = True
                alarm.callback(loop.call_later(seconds, end_the_rest).cancel)
                taken = [events.popleft() for _ in range(len(events))]
                if chunks := [event for event in taken if isinstance(event, Chunk)]:
                    yield chunks
                if _chunk(taken[-1]).finish_reason:
                    return

    async def prompt_progress(self) -> AsyncIterator[PromptProgress]:
        """Yield the progress as the request leaves the queue, and after each step of its prefill."""
        import asyncio

        loop = asyncio.get_running_loop()
        events: asyncio.Queue[_Event] = asyncio.Queue()

        def deliver(event: _Event) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        with self._listening_to_all(deliver):
            while not isinstance(event := await events.get(), Chunk | Error):
                yield event

    async def _awaited_result(self) -> Result:
        async for _ in self.paced(3600):
            pass
        return self.result()

    def _listening(self, listener: Callable[[Chunk | Error], None]) -> contextlib.AbstractContextManager[None]:
        return self._listening_to_all(lambda event: None if isinstance(event, dict) else listener(event))

    @contextlib.contextmanager
    def _listening_to_all(self, listener: Callable[[_Event], None]) -> Iterator[None]:
        self._refuse_after_fork()
        with self._lock:
            for event in self._events:
                listener(event)
            self._listeners += (listener,)
        try:
            yield
        finally:
            with self._lock:
                self._listeners = tuple(other for other in self._listeners if other is not listener)

    def _refuse_after_fork(self) -> None:
        if os.getpid() != self._process and not self.done():
            raise ClosedError(
                "this request was made before a fork, and goes on only in the parent", remedy="wait for it there"
            )

    def _publish(self, event: _Event, outcome: Result | Error | None = None) -> None:
        """Deliver an event from the engine to every listener. The last event comes with the `outcome`."""
        with self._lock:
            self._events.append(event)
            if outcome is not None:
                self._outcome = outcome
                self._cancel = None
                self._ended.set()
            for listener in self._listeners:
                listener(event)


def _chunk(event: Chunk | Error) -> Chunk:
    if isinstance(event, Error):
        raise event
    return event
