"""llama-server's own routes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from runtime_core import LLM, Chunk, Result, TokenLogprobs
from runtime_core.options.generation import (
    DRAFT_LENGTH_OPTIONS,
    SAMPLING_OPTIONS,
    Options,
    adapter_scales,
    with_model_defaults,
)
from runtime_core.server.responses import GenerationResponse, Json, ResponseFormatter
from runtime_core.server.routes import ServiceDependency, logprobs
from runtime_core.server.routes.bodies import MAX_ALTERNATIVES, STREAM_RESPONSES, Body, Chat, PromptBody, Tokens
from runtime_core.server.routes.infill import OtherFile, infill_prompt, infill_stops
from runtime_core.server.service import Service

router = APIRouter()

# The options that /props and /completion report, with their defaults. llama-server writes -1 for one that is not set.
_REPORTED_DEFAULTS = {
    name: -1 if option.default is None else option.default
    for name, option in SAMPLING_OPTIONS.items()
    if option.plain_type and name not in {"logprobs", "prompt_logprobs", "cache_prompt", *DRAFT_LENGTH_OPTIONS}
}


class NativeCompletion(PromptBody):
    n_probs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    return_tokens: bool = False


class Infill(NativeCompletion):
    prompt: str = ""  # what follows the prefix on the cursor's line
    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = Field([], max_length=1000)


class Text(Body):
    model: str | None = None
    content: str = ""
    add_special: bool = False
    parse_special: Literal[True] = True
    with_pieces: bool = False


class Ids(Body):
    model: str | None = None
    tokens: Tokens = Field(default_factory=list)


@router.post("/completion", responses=STREAM_RESPONSES)
@router.post("/completions", include_in_schema=False)
def completion(body: NativeCompletion, service: ServiceDependency) -> Response:
    options = body.options(service.llm, service.settings.defaults, logprobs=body.n_probs or None)
    prompts = body.prompts(service.llm)
    formatter = _NativeFormatter(service, body, prompts, options)
    return GenerationResponse(service, prompts, options, formatter, stream=body.stream)


@router.post("/infill", responses=STREAM_RESPONSES)
def infill(body: Infill, service: ServiceDependency) -> Response:
    llm = service.llm
    options = body.options(llm, service.settings.defaults, logprobs=body.n_probs or None)
    options["stop"] = infill_stops(llm, options.get("stop"))
    prompts = body.n * [infill_prompt(llm, body.input_prefix + body.prompt, body.input_suffix, body.input_extra)]
    formatter = _NativeFormatter(service, body, prompts, options)
    return GenerationResponse(service, prompts, options, formatter, stream=body.stream)


@router.post("/tokenize")
def tokenize(body: Text, service: ServiceDependency) -> Response:
    tokenizer = service.llm.tokenizer
    tokens: list[Any] = service.tokenize(body.content, what="content", param="content", add_special=body.add_special)
    if body.with_pieces:
        pieces = {each: {"id": each, "piece": _piece(tokenizer.token_bytes(each, special=True))} for each in {*tokens}}
        tokens = [pieces[token] for token in tokens]
    return JSONResponse({"tokens": tokens})


@router.post("/detokenize")
def detokenize(body: Ids, service: ServiceDependency) -> Json:
    return {"content": service.llm.tokenizer.decode(body.tokens)}


@router.post("/apply-template")
def apply_template(body: Chat, service: ServiceDependency) -> Json:
    options = body.options(service.llm, service.settings.defaults)
    return {"prompt": service.llm.apply_chat_template(body.conversation(), **options)}


@router.get("/props")
async def props(service: ServiceDependency) -> Json:
    llm = service.llm
    return {
        "default_generation_settings": {
            "params": reported_settings(llm, service.settings.defaults),
            "n_ctx": llm.ctx_size,
        },
        "total_slots": llm.max_sequences,
        "model_alias": service.settings.name,
        "modalities": {"vision": service.llm.sees_images, "audio": False},
        "chat_template": llm.tokenizer.chat_template(),
    }


@router.get("/lora-adapters")
async def lora_adapters(service: ServiceDependency) -> list[Json]:
    """Each adapter, with the scale that it has in a request that names none. `path` is only its name."""
    loaded = service.llm.adapters
    chosen = Options.settle({"lora": service.settings.defaults.get("lora")}, {}, vocab_size=0).lora
    scales = adapter_scales(chosen, loaded) or [0.0] * len(loaded)
    return [{"id": index, "path": name, "scale": scales[index]} for index, name in enumerate(loaded)]


class _NativeFormatter(ResponseFormatter):
    def __init__(self, service: Service, body: NativeCompletion, prompts: list[Any], options: Json) -> None:
        self._llm = service.llm
        self._name = service.settings.name
        self._body = body
        self.reports_progress = body.return_progress
        self._prompts = prompts
        self._settings = reported_settings(service.llm, options) | {"n_probs": body.n_probs, "stream": body.stream}
        self._predicted: Counter[int] = Counter()  # the tokens streamed so far, by answer

    def whole(self, results: list[Result]) -> Json | list[Json]:
        replies = [
            self._summary(index, result) | self._text(result, with_tokens=self._body.return_tokens)
            for index, result in enumerate(results)
        ]
        return replies if len(replies) > 1 else replies[0]

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        self._predicted[index] += len(chunk.token_ids)
        if chunk.token_ids or chunk.text:
            yield self._counts(index, self._predicted[index]) | {"stop": False} | self._text(chunk, with_tokens=True)
        if chunk.finish_reason:
            yield self._summary(index, self.requests[index].result()) | {"content": "", "tokens": []}

    def progress_events(self, index: int, progress: Mapping[str, object]) -> Iterator[Json]:
        yield self._counts(index, 0) | {"stop": False, "content": "", "tokens": [], "prompt_progress": progress}

    def _text(self, answer: Chunk | Result, *, with_tokens: bool) -> Json:
        return {
            "content": answer.text,
            "tokens": answer.token_ids if with_tokens else [],
            **self._probabilities(answer.logprobs),
        }

    def _probabilities(self, entries: list[TokenLogprobs] | None) -> Json:
        return {} if entries is None else {"completion_probabilities": logprobs.as_rows(self._llm.tokenizer, entries)}

    def _counts(self, index: int, predicted: int) -> Json:
        evaluated = self.requests[index].prompt_tokens
        return {"index": index, "id_slot": -1, "tokens_predicted": predicted, "tokens_evaluated": evaluated}

    def _summary(self, index: int, result: Result) -> Json:
        """Return the fields of a finished answer, other than its text."""
        prompt = self._prompts[index]
        predicted = len(result.token_ids)
        length = self.requests[index].prompt_tokens + predicted
        return self._counts(index, predicted) | {
            "stop": True,
            "stop_type": "word" if result.stop_string else "eos" if result.finish_reason == "stop" else "limit",
            "stopping_word": result.stop_string or "",
            "truncated": result.finish_reason == "length" and length >= self._llm.ctx_size,
            "has_new_line": "\n" in result.text,
            "tokens_cached": length - bool(predicted),
            "model": self._name,
            "prompt": prompt if isinstance(prompt, str) else self._decoded(prompt),
            "generation_settings": self._settings,
            "timings": result.timings,
        }

    def _decoded(self, tokens: list[int]) -> str:
        spellings = [self._llm.tokenizer.token_bytes(token, special=True) for token in tokens]
        return b"".join(spellings).decode(errors="replace")


def reported_settings(llm: LLM, options: Mapping[str, Any]) -> Json:
    """Return the sampling options in force, under our names and llama-server's."""
    given = {name: value for name, value in options.items() if value is not None}
    values = _REPORTED_DEFAULTS | with_model_defaults(given, llm.sampling_defaults)
    return {
        **{name: values[name] for name in _REPORTED_DEFAULTS},
        "repeat_penalty": values["repetition_penalty"],
        "n_predict": values["max_tokens"],
        "stop": list(given.get("stop", ())),
    }


def _piece(spelling: bytes) -> str | list[int]:
    """Return a token's text, or its bytes if they are not whole characters."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
