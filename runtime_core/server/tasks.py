"""Waiting for the first of several things, such as an answer and its client's disconnect."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio.to_thread
from starlette.types import Receive

T = TypeVar("T")

DISCONNECTED = object()


async def wait_for_disconnect(receive: Receive) -> object:
    while (await receive())["type"] != "http.disconnect":
        pass
    return DISCONNECTED


async def first_of(*tasks: Callable[[], Awaitable[Any]]) -> Any:
    """Run the tasks together, return the result or the exception of the first to end, and cancel the others."""
    outcomes = []

    async def run(task: Callable[[], Awaitable[Any]]) -> None:
        try:
            outcomes.append(await task())
        except Exception as error:
            outcomes.append(error)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for task in tasks:
            group.start_soon(run, task)
    return outcomes[0]


async def in_own_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Run long work without using up the threads that routes share. If cancelled, this leaves the work to finish."""
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True, limiter=limiter)
