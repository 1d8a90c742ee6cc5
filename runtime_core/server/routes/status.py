"""Health and counters."""

import psutil
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from runtime_core.server.metrics import as_text
from runtime_core.server.responses import Json
from runtime_core.server.routes import CatalogDependency
from runtime_core.server.routes.llama_server import reported_settings

router = APIRouter()


@router.get("/health")
@router.get("/v1/health", include_in_schema=False)
async def health(catalog: CatalogDependency) -> Json:
    """503 when an engine is stuck and during a drain. With one model, also while it loads and when it has stopped."""
    catalog.check_health()
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(catalog: CatalogDependency) -> Response:
    return Response(as_text(await catalog.metrics()), media_type=CONTENT_TYPE_LATEST)


@router.get("/stats")
async def stats(catalog: CatalogDependency, model: str | None = None) -> Json:
    """`LLM.stats` of the named model or else of the first, and what the page shows beside it. This loads no model."""
    catalog.check_health()
    service = catalog.find(model or next(iter(catalog.services)))
    about: Json = {"model": service.settings.name}
    if llm := service.model:
        about |= {"device": llm.device, "ctx_size": llm.ctx_size}
    about["models"] = {name: catalog.state(each) for name, each in catalog.services.items()}
    return about | {"resident_bytes": psutil.Process().memory_info().rss} | await service.stats()


@router.get("/page/models", include_in_schema=False)
def page_models(catalog: CatalogDependency) -> list[Json]:
    """The chat page's menu: each model and adapter, and what it can do. This loads no model."""
    entries = []
    for name, service in catalog.names().items():
        entry: Json = {"name": name, "base": service.settings.name}
        if llm := service.model:
            entry |= {"task": llm.task, "sees_images": llm.sees_images}
            entry["defaults"] = reported_settings(llm, service.settings.defaults)
        else:
            entry["task"] = catalog.describe(service).report.get("task", "generate")
        entries.append(entry)
    return entries
