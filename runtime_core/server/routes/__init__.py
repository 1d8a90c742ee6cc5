"""The routes, in a module for each API that they follow."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated

from fastapi import Depends, Request

from runtime_core.server.catalog import Catalog
from runtime_core.server.service import Service

Load = Callable[[object, float | None], Awaitable[Service]]  # takes a model's name, and the seconds to keep it


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


CatalogDependency = Annotated[Catalog, Depends(_catalog)]


async def _load(request: Request, catalog: CatalogDependency) -> AsyncIterator[Load]:
    """A function that loads a model, which then stays until the response's last byte is sent."""

    async def load(name: object, keep: float | None) -> Service:
        service = catalog.find(name)
        await held.enter_async_context(catalog.using(service, request.receive, keep))
        service.llm  # noqa: B018  (a 503 while it loads, when an adapter's name would be taken for the base's)
        return service.called(name)

    async with contextlib.AsyncExitStack() as held:
        yield load


LoadDependency = Annotated[Load, Depends(_load)]


async def _service(request: Request, load: LoadDependency) -> Service:
    """The model that the body names, or else the query."""
    body = await request.json() if request.method == "POST" else None  # FastAPI has parsed it already
    name = body.get("model") if isinstance(body, dict) else None
    return await load(name or request.query_params.get("model"), None)


ServiceDependency = Annotated[Service, Depends(_service)]
