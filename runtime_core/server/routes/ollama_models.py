"""Ollama's routes that list and describe models. None of them loads one."""

import contextlib
import functools
import hashlib
import os
import time
from datetime import datetime, timezone
from typing import Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AliasChoices, Field

import runtime_core
from runtime_core.server.failures import Failure
from runtime_core.server.responses import Json
from runtime_core.server.routes import CatalogDependency
from runtime_core.server.routes.bodies import Body
from runtime_core.server.service import Service

router = APIRouter(prefix="/api")

_API_VERSION = "0.12.11"  # Ollama's numbering, since clients compare it before they use tools or thinking
_CENTURY_SECONDS = 100 * 365 * 86400  # the expiry of a model that has none
_MODEL_INFO = {"context": "context_length", "width": "embedding_length", "layers": "block_count"}
_CAPABILITIES = {"generate": ["completion", "tools"], "embed": ["embedding"]}


class Show(Body):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


@router.get("/version")
async def version() -> Json:
    return {"version": _API_VERSION, "runtime_core": runtime_core.__version__}


@router.get("/tags")
def tags(catalog: CatalogDependency) -> Json:
    return {"models": [_entry(service) for service in catalog.services.values()]}


@router.get("/ps")
async def ps(catalog: CatalogDependency) -> Json:
    running = []
    for service in catalog.services.values():
        if catalog.state(service) == "loaded" and (llm := service.model):
            expiry = _date(time.time() + min(catalog.seconds_left(service), _CENTURY_SECONDS))
            about = {"expires_at": expiry, "context_length": llm.ctx_size, "device": llm.device}
            running.append(await run_in_threadpool(_entry, service) | about)
    return {"models": running}


@router.post("/show")
def show(body: Show, catalog: CatalogDependency) -> Json:
    """The template, and whether the model sees images or thinks, are known only while it is loaded."""
    service = catalog.find(body.model)
    report, entry, llm = _report(service), _entry(service), service.model
    family = report.get("architecture", "unknown")
    info = {"general.architecture": family, "general.parameter_count": report.get("parameters", 0)}
    info |= {f"{family}.{name}": report[key] for key, name in _MODEL_INFO.items() if key in report}
    capabilities = [*_CAPABILITIES.get(report.get("task", "generate"), ())]
    template = llm.tokenizer.chat_template() if llm else ""
    if llm:
        info[f"{family}.context_length"] = llm.ctx_size  # which clients send back as num_ctx
        capabilities += ["vision"] * llm.sees_images + ["thinking"] * ("think" in template)
    described = {"template": template, "model_info": info, "capabilities": capabilities}
    return described | {"modified_at": entry["modified_at"], "details": entry["details"]}


@router.post("/pull", include_in_schema=False)
@router.post("/push", include_in_schema=False)
@router.post("/create", include_in_schema=False)
@router.post("/copy", include_in_schema=False)
@router.delete("/delete", include_in_schema=False)
async def refuse(request: Request) -> None:
    cause = f"{request.url.path.rpartition('/')[2]} is not supported, since no client may change the server's models"
    raise Failure(403, cause, remedy="name models on the command line of serve, or put them in --models-dir")


def _entry(service: Service) -> Json:
    name, report = service.settings.name, _report(service)
    modified = 0.0
    with contextlib.suppress(OSError):  # a hub id has no file of its own
        modified = os.path.getmtime(service.source or "")
    size, family, types = report.get("weight_bytes", 0), report.get("architecture", ""), report.get("tensor_types", {})
    count = report.get("parameters", 0)
    matrices = {kind: tensors for kind, tensors in types.items() if kind != "F32"} or types  # norms are F32 in any GGUF
    return {
        "name": name,
        "model": name,
        "modified_at": _date(modified),
        "size": size,
        "digest": hashlib.sha256(f"{name} {size} {modified}".encode()).hexdigest(),  # clients use it only as a key
        "details": {
            "parent_model": "",
            "format": report.get("format", ""),
            "family": family,
            "families": [family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": max(matrices, key=matrices.__getitem__, default=""),
        },
    }


def _report(service: Service) -> dict[str, Any]:
    """What the model's headers say. A damaged model is still listed, and a request for it gives the cause."""
    try:
        return _inspect(os.fspath(service.source)) if service.source else {}
    except runtime_core.Error:
        return {}


_inspect = functools.cache(runtime_core.inspect)  # clients poll these routes


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()
