"""Ollama's routes that run a model."""

import contextlib
import json
import math
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from runtime_core import Chunk, Reply, Result, ToolCall
from runtime_core.server.catalog import Catalog
from runtime_core.server.failures import Failure
from runtime_core.server.responses import GenerationResponse, Json, ResponseFormatter, encode_lines
from runtime_core.server.routes import CatalogDependency, Load, LoadDependency, logprobs
from runtime_core.server.routes.bodies import Chat, PromptBody
from runtime_core.server.routes.infill import infill_prompt, infill_stops
from runtime_core.server.routes.ollama_bodies import (
    ChatRequest,
    EmbeddingRequest,
    EmbedRequest,
    GenerateRequest,
    ModelRequest,
)
from runtime_core.server.routes.texts import Progress, check_count, computed_reply
from runtime_core.server.service import Service

router = APIRouter(prefix="/api")

_STREAM_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/x-ndjson": {}}}}


@router.post("/chat", responses=_STREAM_RESPONSES)
async def chat(body: ChatRequest, catalog: CatalogDependency, load: LoadDependency) -> Response:
    return await _answer(body, catalog, load)


@router.post("/generate", responses=_STREAM_RESPONSES)
async def generate(body: GenerateRequest, catalog: CatalogDependency, load: LoadDependency) -> Response:
    return await _answer(body, catalog, load)


@router.post("/embed")
async def embed(body: EmbedRequest, request: Request, catalog: CatalogDependency, load: LoadDependency) -> Response:
    texts, clock = body.texts(), _Clock()
    check_count(len(texts), "input")
    service = await _loaded(body, catalog, load)
    clock.note_load()
    llm = service.llm

    def answer(progress: Progress) -> Json:
        vectors = llm.embed(texts, dimensions=body.dimensions or None, truncate=body.truncate, progress=progress)
        about = {"model": service.settings.name, "prompt_eval_count": progress.tokens, **clock.durations()}
        return about | {"embeddings": vectors.tolist()}

    return await computed_reply(request, service, texts, answer)


@router.post("/embeddings")
async def embedding(
    body: EmbeddingRequest, request: Request, catalog: CatalogDependency, load: LoadDependency
) -> Response:
    """The older route, for one text. As in Ollama, its vector is not scaled to length 1."""
    texts = [body.prompt] * bool(body.prompt)
    service = await _loaded(body, catalog, load)
    llm = service.llm

    def answer(progress: Progress) -> Json:
        vectors = llm.embed(texts, normalize=False, truncate=body.truncate, progress=progress)
        return {"embedding": vectors.ravel().tolist()}

    return await computed_reply(request, service, texts, answer)


async def _answer(body: ChatRequest | GenerateRequest, catalog: Catalog, load: Load) -> Response:
    found = catalog.find(body.model)
    formatter = _Formatter(found.called(body.model), body)
    request = await run_in_threadpool(body.translate)
    if request is None and body.seconds_to_keep() == 0:
        await catalog.unload(found)
        return JSONResponse(formatter.event(Reply(), done=True, done_reason="unload"))
    service = await _loaded(body, catalog, load)
    formatter.clock.note_load()
    if request is None:
        return JSONResponse(formatter.event(Reply(), done=True, done_reason="load"))
    prompt, options = await run_in_threadpool(_prepare, service, body, request)
    return GenerationResponse(service, [prompt], options, formatter, stream=body.stream)


async def _loaded(body: ModelRequest, catalog: Catalog, load: Load) -> Service:
    body.options.refuse_fixed()
    service = await load(body.model, body.seconds_to_keep())
    ctx_size = service.llm.ctx_size
    if body.options.num_ctx > ctx_size:  # a smaller one is met, since a context takes memory only as it fills
        description = await run_in_threadpool(catalog.describe, service)
        body.options.check_context(ctx_size, trained=description.report.get("context", math.inf))
    return service


def _prepare(service: Service, body: ChatRequest | GenerateRequest, request: Chat | PromptBody) -> tuple[Any, Json]:
    llm, defaults = service.llm, service.settings.defaults
    if isinstance(request, Chat):
        return request.conversation(), request.options(llm, defaults)
    assert isinstance(body, GenerateRequest)
    options = request.options(llm, defaults, logprobs=body.top_logprobs if body.logprobs else None)
    if not body.suffix:
        return body.prompt, options
    return infill_prompt(llm, body.prompt, body.suffix), options | {"stop": infill_stops(llm, options.get("stop"))}


class _Clock:
    """A request's durations, in nanoseconds from its arrival."""

    def __init__(self) -> None:
        self._arrival = self._loaded = time.perf_counter_ns()

    def note_load(self) -> None:
        self._loaded = time.perf_counter_ns()

    def durations(self) -> Json:
        return {"total_duration": time.perf_counter_ns() - self._arrival, "load_duration": self._loaded - self._arrival}


class _Formatter(ResponseFormatter):
    stream_type = b"application/x-ndjson"

    def __init__(self, service: Service, body: ChatRequest | GenerateRequest) -> None:
        self.service = service
        self.clock = _Clock()
        self._is_chat = isinstance(body, ChatRequest)

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        reply = result.reply or Reply(content=result.text)
        return self.event(reply, **self._logprobs(result), **self._summary(result))

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        reply = chunk.reply or Reply(content=chunk.text)
        if reply.content or reply.reasoning or chunk.logprobs:
            yield self.event(Reply(content=reply.content, reasoning=reply.reasoning), **self._logprobs(chunk))

    def last_events(self, results: list[Result]) -> Iterator[Json]:
        """Calls come last and whole, since their arguments are an object, and not text that could grow."""
        (result,) = results
        if result.reply and result.reply.tool_calls:
            yield self.event(Reply(tool_calls=result.reply.tool_calls))
        yield self.event(Reply(), **self._summary(result))

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        return [{"error": str(failure)}]

    def encode(self, events: Iterable[Json | str]) -> bytes:
        return encode_lines(events)

    def keep_alive(self) -> bytes:
        return self.encode([self.event(Reply())])  # clients parse every line, so a blank one would not do

    def event(self, reply: Reply, **fields: Any) -> Json:
        optional = {"thinking": reply.reasoning, "tool_calls": list(_whole_calls(reply.tool_calls))}
        optional = {name: value for name, value in optional.items() if value}
        if self._is_chat:
            said: Json = {"message": {"role": "assistant", "content": reply.content, **optional}}
        else:
            said = {"response": reply.content, **optional}
        now = datetime.now(timezone.utc).isoformat()
        return {"model": self.service.settings.name, "created_at": now, **said, "done": False, **fields}

    def _logprobs(self, answer: Chunk | Result) -> Json:
        model = self.service.model
        return {"logprobs": logprobs.as_rows(model.tokenizer, answer.logprobs)} if model and answer.logprobs else {}

    def _summary(self, result: Result) -> Json:
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            **self.clock.durations(),
            "prompt_eval_count": self.requests[0].prompt_tokens,
            "prompt_eval_duration": round(1e6 * result.timings["prompt_ms"]),
            "eval_count": len(result.token_ids),
            "eval_duration": round(1e6 * result.timings["predicted_ms"]),
        }


def _whole_calls(calls: list[ToolCall]) -> Iterator[Json]:
    for call in calls:
        with contextlib.suppress(ValueError):  # it was cut off, which `done_reason` says
            function = {"index": call.index, "name": call.name, "arguments": json.loads(call.arguments)}
            yield {"id": call.id, "function": function}
