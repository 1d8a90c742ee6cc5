"""Ollama's routes that list and describe models. None of them loads one."""

import hashlib
import re
import time
from datetime import datetime, timezone

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AliasChoices, Field

import runtime_core
from runtime_core.server.catalog import Catalog
from runtime_core.server.failures import Failure
from runtime_core.server.responses import Json
from runtime_core.server.routes import CatalogDependency
from runtime_core.server.routes.bodies import Body

router = APIRouter(prefix="/api")

_API_VERSION = "0.12.11"  # Ollama's numbering, since clients compare it before they use tools or thinking
_CENTURY_SECONDS = 100 * 365 * 86400  # the expiry of a model that has none
_MODEL_INFO = {"context": "context_length", "width": "embedding_length", "layers": "block_count"}
_CAPABILITIES = {"generate": ["completion", "tools"], "embed": ["embedding"]}
_THINKS = re.compile(r"</think>|\[/THINK\]|enable_thinking|reasoning_effort")  # in a chat template


class Show(Body):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


@router.get("/version")
async def version() -> Json:
    return {"version": _API_VERSION, "runtime_core": runtime_core.__version__}


@router.get("/tags")
def tags(catalog: CatalogDependency) -> Json:
    return {"models": [_entry(catalog, name) for name in catalog.names()]}


@router.get("/ps")
async def ps(catalog: CatalogDependency) -> Json:
    running = []
    for service in catalog.services.values():
        if catalog.state(service) == "loaded" and (llm := service.model):
            expiry = _date(time.time() + min(catalog.seconds_left(service), _CENTURY_SECONDS))
            about = {"expires_at": expiry, "context_length": llm.ctx_size, "device": llm.device}
            running.append(await run_in_threadpool(_entry, catalog, service.settings.name) | about)
    return {"models": running}


@router.post("/show")
def show(body: Show, catalog: CatalogDependency) -> Json:
    service = catalog.find(body.model)
    description, entry = catalog.describe(service), _entry(catalog, service.settings.name)
    report, llm = description.report, service.model
    task = llm.task if llm else report.get("task", "generate") if report.get("supported") else ""
    template = llm.tokenizer.chat_template() if llm else description.chat_template
    model = llm or description
    family = report.get("architecture", "unknown")
    sizes = report | {"context": model.ctx_size}  # clients send it back as num_ctx
    info = {"general.architecture": family, "general.parameter_count": report.get("parameters", 0)}
    info |= {f"{family}.{name}": sizes[key] for key, name in _MODEL_INFO.items() if sizes.get(key)}
    capabilities = [*_CAPABILITIES.get(task, ())]
    if task == "generate":
        capabilities += ["vision"] * model.sees_images + ["thinking"] * bool(_THINKS.search(template))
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


def _entry(catalog: Catalog, name: str) -> Json:
    description = catalog.describe(catalog.find(name))
    report, modified = description.report, description.modified
    size, family, count = report.get("weight_bytes", 0), report.get("architecture", ""), report.get("parameters", 0)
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
            "quantization_level": _main_type(report),
        },
    }


def _main_type(report: Json) -> str:
    """The commonest type of tensor. In a GGUF file F32 comes last, since every norm has that type."""
    counts: dict[str, int] = report.get("tensor_types", {})
    return max(counts, key=lambda kind: (kind != "F32" or report["format"] != "gguf", counts[kind]), default="")


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()
