"""OpenAI's chat completions, completions and models."""

import codecs
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field, field_validator

from runtime_core import Chunk, Reply, Result, ToolCall, __version__
from runtime_core.server.failures import Failure
from runtime_core.server.responses import GenerationResponse, Json, ResponseFormatter
from runtime_core.server.routes import CatalogDependency, ServiceDependency, logprobs
from runtime_core.server.routes.bodies import MAX_ALTERNATIVES, STREAM_RESPONSES, Chat, PromptBody, StreamOptions
from runtime_core.server.routes.infill import infill_prompt, infill_stops
from runtime_core.server.service import Service

router = APIRouter()
_STARTED = int(time.time())


class Completion(PromptBody):
    stream_options: StreamOptions = StreamOptions()
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    echo: bool = False
    suffix: str = ""

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_a_count(cls, given: Any) -> Any:
        return (0 if given else None) if isinstance(given, bool) else given


@router.post("/chat/completions", responses=STREAM_RESPONSES)
def chat_completions(body: Chat, service: ServiceDependency) -> Response:
    options = body.options(service.llm, service.settings.defaults)
    prompts = body.n * [body.conversation()]
    return GenerationResponse(service, prompts, options, _ChatFormatter(service, body), stream=body.stream)


@router.post("/completions", responses=STREAM_RESPONSES)
def completions(body: Completion, service: ServiceDependency) -> Response:
    llm = service.llm
    options = body.options(llm, service.settings.defaults, prompt_logprobs=body.logprobs if body.echo else None)
    prompts = body.prompts(llm)
    if body.echo and body.stream and body.logprobs is not None:
        raise Failure(400, "echo with logprobs cannot be streamed", remedy="leave out stream", param="echo")
    if body.suffix:
        if body.echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise Failure(400, "suffix needs a prompt of text, and no echo", remedy="send that", param="suffix")
        filled = {prompt: infill_prompt(llm, prompt, body.suffix) for prompt in set(prompts)}
        prompts = [filled[prompt] for prompt in prompts]
        options["stop"] = infill_stops(llm, options.get("stop"))
    formatter = _CompletionFormatter(service, body, echoed=prompts if body.echo else [])
    return GenerationResponse(service, prompts, options, formatter, stream=body.stream)


@router.get("/models")
async def models(catalog: CatalogDependency) -> Json:
    return {"object": "list", "data": [await model(name, catalog) for name in catalog.names()]}


@router.get("/models/{name:path}")
async def model(name: str, catalog: CatalogDependency) -> Json:
    """This loads no model. If there is only one, any name means it."""
    service = catalog.find(name)
    if len(catalog.services) == 1:  # as llama-server does; among several, one model's trouble must not hide the rest
        catalog.check_health()
    llm, called = service.model, service.called(name)
    return {
        "id": called.settings.name,
        **({} if called is service else {"parent": service.settings.name}),
        "object": "model",
        "created": _STARTED,
        "owned_by": "runtime-core",
        "status": {"value": catalog.state(service)},
        "meta": llm and {"n_vocab": llm.vocab_size, "n_ctx": llm.ctx_size},
    }


class _OpenAIFormatter(ResponseFormatter):
    """What the replies of chat completions and of completions have in common."""

    id_prefix: str
    whole_object: str  # the field `object` of a reply that is not streamed
    event_object: str  # the same field in a stream

    def __init__(self, service: Service, body: Chat | Completion) -> None:
        self._tokenizer = service.llm.tokenizer
        self._body = body
        self.reports_progress = body.return_progress
        self._common = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": service.settings.name,
            "system_fingerprint": f"runtime-core-{__version__}",
        }

    @abstractmethod
    def _choice(self, index: int, answer: Chunk | Result) -> Json:
        """Return the fields of a choice, other than its index and its finish reason."""

    @abstractmethod
    def _empty_choice(self, index: int) -> Json:
        """Return the fields of a streamed choice that adds no text."""

    def whole(self, results: list[Result]) -> Json:
        choices = [self._full_choice(index, result) for index, result in enumerate(results)]
        return {**self._common, "object": self.whole_object, "choices": choices, **self._totals(results)}

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.logprobs or chunk.finish_reason:
            timings = {"timings": self.requests[index].result().timings} if chunk.finish_reason else {}
            yield self._event([self._full_choice(index, chunk)]) | timings

    def progress_events(self, index: int, progress: Mapping[str, object]) -> Iterator[Json]:
        yield self._empty_event(index) | {"prompt_progress": progress}

    def _empty_event(self, index: int) -> Json:
        return self._event([{"index": index, **self._empty_choice(index), "logprobs": None, "finish_reason": None}])

    def last_events(self, results: list[Result]) -> Iterable[Json | str]:
        if self._body.stream_options.include_usage:
            yield self._event([]) | self._totals(results)
        yield "[DONE]"

    def _event(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return {**self._common, "object": self.event_object, "choices": choices, **usage}

    def _full_choice(self, index: int, answer: Chunk | Result) -> Json:
        return {"index": index, **self._choice(index, answer), "finish_reason": answer.finish_reason}

    def _totals(self, results: list[Result]) -> Json:
        """Return the usage and the timings. A prompt counts once, however many choices it has."""
        prompt = sum(request.prompt_tokens for request in self.requests[:: self._body.n])
        completion = sum(len(result.token_ids) for result in results)
        cached = {"cached_tokens": sum(result.timings["cache_n"] for result in results[:: self._body.n])}
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {"usage": usage | {"prompt_tokens_details": cached}, "timings": results[0].timings}


class _ChatFormatter(_OpenAIFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: Chat) -> None:
        super().__init__(service, body)
        self._begun: set[int] = set()
        self._is_raw = body.reasoning_format == "none"  # thinking then stays in the content

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        if index not in self._begun:
            yield self._empty_event(index)
        yield from super().events(index, chunk)

    def _empty_choice(self, index: int) -> Json:
        """Only the first names the role, since some clients join the values of all deltas."""
        is_first = index not in self._begun
        self._begun.add(index)
        return {"delta": {"role": "assistant", "content": ""} if is_first else {}}

    def _choice(self, index: int, answer: Chunk | Result) -> Json:
        reply = answer.reply if answer.reply and not self._is_raw else Reply(content=answer.text)
        parts = {"content": reply.content, "reasoning_content": reply.reasoning}
        message: Json = {name: text for name, text in parts.items() if text}
        if reply.tool_calls:
            message["tool_calls"] = [
                _tool_call(call, with_index=isinstance(answer, Chunk)) for call in reply.tool_calls
            ]
        rows = None if answer.logprobs is None else {"content": logprobs.as_rows(self._tokenizer, answer.logprobs)}
        if isinstance(answer, Chunk):
            return {"delta": message, "logprobs": rows}
        return {
            "message": {"role": "assistant", "content": None if reply.tool_calls else "", **message},
            "logprobs": rows,
        }


def _tool_call(call: ToolCall, *, with_index: bool) -> Json:
    named: Json = {"name": call.name} if call.name else {}
    identity = {"id": call.id, "type": "function"} if call.name else {}
    return {
        **({"index": call.index} if with_index else {}),
        **identity,
        "function": named | {"arguments": call.arguments},
    }


class _CompletionFormatter(_OpenAIFormatter):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, service: Service, body: Completion, *, echoed: list[Any]) -> None:
        super().__init__(service, body)
        self._unechoed = dict(enumerate(echoed))  # the prompts that are still to precede their answers
        self._decoders: dict[int, Any] = defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("replace"))
        self._lengths: dict[int, int] = defaultdict(int)  # the characters so far, by answer, for `text_offset`

    def _empty_choice(self, index: int) -> Json:
        return {"text": ""}

    def _choice(self, index: int, answer: Chunk | Result) -> Json:
        prompt = self._unechoed.pop(index, "")
        text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + answer.text
        if answer.logprobs is None:
            return {"text": text, "logprobs": None}
        of_prompt = answer.prompt_logprobs if isinstance(answer, Result) else None
        entries = [*(of_prompt or ()), *answer.logprobs]
        offsets = []
        for entry in entries:
            offsets.append(self._lengths[index])
            self._lengths[index] += len(self._decoders[index].decode(self._tokenizer.token_bytes(entry.token_id)))
        columns = logprobs.as_columns(logprobs.as_rows(self._tokenizer, entries), offsets)
        if of_prompt:  # nothing predicts the first token
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = columns["content"][0]["logprob"] = None
        return {"text": text, "logprobs": columns}
