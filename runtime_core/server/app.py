"""The routes and their guards, as one ASGI application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

import runtime_core
from runtime_core.server.access_log import AccessLog
from runtime_core.server.catalog import Catalog
from runtime_core.server.failures import Failure
from runtime_core.server.guard import Guard
from runtime_core.server.routes import (
    anthropic,
    embeddings,
    llama_server,
    ollama,
    ollama_models,
    openai,
    openai_responses,
    page,
    status,
)
from runtime_core.server.routes.bodies import FailureBody
from runtime_core.server.service import Service
from runtime_core.server.settings import Settings


def create_app(service: Service | Catalog) -> FastAPI:
    """Return an ASGI application that answers every route from one model's `Service`, or from several `Models`."""
    app = FastAPI(
        title="runtime-core",
        version=runtime_core.__version__,
        docs_url=None,  # these two pages load scripts from elsewhere
        redoc_url=None,
        telemetry={"auto_configure": False},
        responses={kind: {"model": FailureBody} for kind in ("4XX", "503")},
    )
    app.state.service = service
    app.state.catalog = (
        Catalog([service], service.settings, service.responses) if isinstance(service, Service) else service
    )
    for prefix in ("/v1", "/v3"):
        app.include_router(openai.router, prefix=prefix)
        app.include_router(openai_responses.router, prefix=prefix)
        app.include_router(embeddings.router, prefix=prefix)
    app.include_router(anthropic.router)
    app.include_router(ollama.router)
    app.include_router(ollama_models.router)
    app.include_router(llama_server.router)  # before OpenAI's bare routes, so that /completions is llama-server's
    for prefix in ("", "/v3/v1"):
        app.include_router(openai.router, prefix=prefix, include_in_schema=False)
        app.include_router(openai_responses.router, prefix=prefix, include_in_schema=False)
    for prefix in ("", "/v2", "/v3/v1", "/v3/v2"):  # Cohere's client adds /v1 or /v2 to the address that it is given
        app.include_router(embeddings.router, prefix=prefix, include_in_schema=False)
    app.include_router(status.router)
    return add_page_and_guards(app, service.settings)


def add_page_and_guards(app: FastAPI, settings: Settings) -> FastAPI:
    """Add the chat page, the error handlers, the `Guard`, the access log and CORS to `app`, and return it."""
    app.include_router(page.router)
    for kind in (runtime_core.Error, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_failure)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(AccessLog)
    if origins := settings.allowed_origins:  # outermost, since a browser's preflight carries no key
        options = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **options)  # type: ignore[arg-type]
    return app


async def _answer_failure(request: Request, error: Exception) -> Response:
    return Failure.from_error(error).response(request.scope)
