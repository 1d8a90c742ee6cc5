"""OpenAI's chat completions, completions and models."""

import codecs
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field, field_validator

from runtime_core import Chunk, Reply, Result, ToolCall, __version__
from runtime_core.server.responses import GenerationResponse, Json, ResponseFormatter
from runtime_core.server.routes import TheService, logprobs
from runtime_core.server.routes.bodies import MOST_ALTERNATIVES, STREAMED_TOO, Chat, PromptBody, StreamOptions
from runtime_core.server.service import Service

router = APIRouter()
_STARTED = int(time.time())


class Completion(PromptBody):
    stream_options: StreamOptions = StreamOptions()
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_a_count(cls, given: Any) -> Any:
        return (0 if given else None) if isinstance(given, bool) else given


@router.post("/chat/completions", responses=STREAMED_TOO)
def chat_completions(body: Chat, service: TheService) -> Response:
    options = body.options(service.llm, service.settings.defaults)
    return GenerationResponse(
        service, body.n * [body.conversation()], options, _Chat(service, body), stream=body.stream
    )


@router.post("/completions", responses=STREAMED_TOO)
def completions(body: Completion, service: TheService) -> Response:
    options = body.options(service.llm, service.settings.defaults)
    return GenerationResponse(
        service, body.prompts(service.llm), options, _Completion(service, body), stream=body.stream
    )


@router.get("/models")
async def models(service: TheService) -> Json:
    return {"object": "list", "data": [await model(service.settings.name, service)]}


@router.get("/models/{name:path}")
async def model(name: str, service: TheService) -> Json:
    """Any name means the one model."""
    meta = {"n_vocab": service.llm.vocab_size, "n_ctx": service.llm.ctx_size}
    return {
        "id": service.settings.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "runtime-core",
        "meta": meta,
    }


class _Choices(ResponseFormatter):
    prefix: str
    whole_kind: str
    event_kind: str

    def __init__(self, service: Service, body: Chat | Completion) -> None:
        self._tokenizer, self._body = service.llm.tokenizer, body
        self._common = {
            "id": f"{self.prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": service.settings.name,
            "system_fingerprint": f"runtime-core-{__version__}",
        }

    @abstractmethod
    def _choice(self, index: int, made: Chunk | Result) -> Json:
        """All but its index and finish reason."""

    def whole(self, results: list[Result]) -> Json:
        choices = [self._numbered(index, result) for index, result in enumerate(results)]
        return {**self._common, "object": self.whole_kind, "choices": choices, **self._totals(results)}

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.logprobs or chunk.finish_reason:
            timings = {"timings": self.requests[index].result().timings} if chunk.finish_reason else {}
            yield self._event([self._numbered(index, chunk)]) | timings

    def last_events(self, results: list[Result]) -> Iterable[Json | str]:
        return [
            *([self._event([]) | self._totals(results)] if self._body.stream_options.include_usage else []),
            "[DONE]",
        ]

    def _event(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return {**self._common, "object": self.event_kind, "choices": choices, **usage}

    def _numbered(self, index: int, made: Chunk | Result) -> Json:
        return {"index": index, **self._choice(index, made), "finish_reason": made.finish_reason}

    def _totals(self, results: list[Result]) -> Json:
        """A prompt counts once, however many choices it has."""
        prompt = sum(request.prompt_tokens for request in self.requests[:: self._body.n])
        made = sum(len(result.token_ids) for result in results)
        cached = {"cached_tokens": sum(result.timings["cache_n"] for result in results[:: self._body.n])}
        usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return {"usage": usage | {"prompt_tokens_details": cached}, "timings": results[0].timings}


class _Chat(_Choices):
    prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: Chat) -> None:
        super().__init__(service, body)
        self._begun: set[int] = set()
        self._is_raw = body.reasoning_format == "none"

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", "content": ""}
            yield self._event([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])
        yield from super().events(index, chunk)

    def _choice(self, index: int, made: Chunk | Result) -> Json:
        reply = made.reply if made.reply and not self._is_raw else Reply(content=made.text)
        parts = {"content": reply.content, "reasoning_content": reply.reasoning}
        message: Json = {name: text for name, text in parts.items() if text}
        if reply.tool_calls:
            message["tool_calls"] = [_call(call, numbered=isinstance(made, Chunk)) for call in reply.tool_calls]
        rows = None if made.logprobs is None else {"content": logprobs.listed(self._tokenizer, made.logprobs)}
        if isinstance(made, Chunk):
            return {"delta": message, "logprobs": rows}
        return {
            "message": {"role": "assistant", "content": None if reply.tool_calls else "", **message},
            "logprobs": rows,
        }


def _call(call: ToolCall, *, numbered: bool) -> Json:
    named: Json = {"name": call.name} if call.name else {}
    identity = {"id": call.id, "type": "function"} if call.name else {}
    return {
        **({"index": call.index} if numbered else {}),
        **identity,
        "function": named | {"arguments": call.arguments},
    }


class _Completion(_Choices):
    prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: Completion) -> None:
        super().__init__(service, body)
        self._decoders: dict[int, Any] = defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("replace"))
        self._lengths: dict[int, int] = defaultdict(int)

    def _choice(self, index: int, made: Chunk | Result) -> Json:
        if made.logprobs is None:
            return {"text": made.text, "logprobs": None}
        offsets = []
        for entry in made.logprobs:
            offsets.append(self._lengths[index])
            self._lengths[index] += len(self._decoders[index].decode(self._tokenizer.token_bytes(entry.token_id)))
        rows = logprobs.listed(self._tokenizer, made.logprobs)
        return {"text": made.text, "logprobs": logprobs.in_columns(rows, offsets)}
