"""Health and counters."""

import psutil
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from runtime_core.server.responses import Json
from runtime_core.server.routes import ServiceDependency

router = APIRouter()


@router.get("/health")
@router.get("/v1/health", include_in_schema=False)
async def health(service: ServiceDependency) -> Json:
    """503 while the model loads, when the engine has stopped or is stuck, and during a drain."""
    service.llm  # noqa: B018  (reading it raises the 503)
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: ServiceDependency) -> Response:
    return Response(service.metrics.render(await service.stats()), media_type=CONTENT_TYPE_LATEST)


@router.get("/stats")
async def stats(service: ServiceDependency) -> Json:
    """`LLM.stats`, and what the page shows beside it."""
    llm = service.llm
    about = {"model": service.settings.name, "device": llm.device, "ctx_size": llm.ctx_size}
    return about | {"resident_bytes": psutil.Process().memory_info().rss} | await service.stats()
