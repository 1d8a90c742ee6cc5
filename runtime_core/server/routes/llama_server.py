"""llama-server's own routes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from runtime_core import LLM, Chunk, Result, TokenLogprobs
from runtime_core.options.generation import DRAFT_LENGTH_OPTIONS, SAMPLING_OPTIONS, with_model_defaults
from runtime_core.server.failures import Failure
from runtime_core.server.responses import GenerationResponse, Json, ResponseFormatter
from runtime_core.server.routes import TheService, logprobs
from runtime_core.server.routes.bodies import MOST_ALTERNATIVES, STREAMED_TOO, Body, Chat, PromptBody, Tokens
from runtime_core.server.service import Service

router = APIRouter()

# The options that /props and /completion report, with their defaults. llama-server writes -1 for one that is not set.
_REPORTED_DEFAULTS = {
    name: -1 if option.default is None else option.default
    for name, option in SAMPLING_OPTIONS.items()
    if option.plain_type and name not in {"logprobs", "cache_prompt", *DRAFT_LENGTH_OPTIONS}
}


class NativeCompletion(PromptBody):
    n_probs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    return_tokens: bool = False


class Text(Body):
    content: str = ""
    add_special: bool = False
    parse_special: Literal[True] = True
    with_pieces: bool = False


class Ids(Body):
    tokens: Tokens = Field(default_factory=list)


@router.post("/completion", responses=STREAMED_TOO)
@router.post("/completions", include_in_schema=False)
def completion(body: NativeCompletion, service: TheService) -> Response:
    options = body.options(service.llm, service.settings.defaults, logprobs=body.n_probs or None)
    prompts = body.prompts(service.llm)
    return GenerationResponse(
        service, prompts, options, _Completion(service, body, prompts, options), stream=body.stream
    )


@router.post("/tokenize")
def tokenize(body: Text, service: TheService) -> Response:
    tokenizer, most = service.llm.tokenizer, max(2**20, 8 * service.llm.ctx_size)
    if len(body.content) > most:  # tokenizing takes 200 times the text's memory
        raise Failure(400, f"content has more than {most} characters; send it in parts", param="content")
    tokens: list[Any] = tokenizer.encode(body.content, add_special=body.add_special)
    if body.with_pieces:
        described = {
            each: {"id": each, "piece": _piece(tokenizer.token_bytes(each, special=True))} for each in {*tokens}
        }
        tokens = [described[token] for token in tokens]
    return JSONResponse({"tokens": tokens})


@router.post("/detokenize")
def detokenize(body: Ids, service: TheService) -> Json:
    return {"content": service.llm.tokenizer.decode(body.tokens)}


@router.post("/apply-template")
def apply_template(body: Chat, service: TheService) -> Json:
    options = body.options(service.llm, service.settings.defaults)
    return {"prompt": service.llm.apply_chat_template(body.conversation(), **options)}


@router.get("/props")
async def props(service: TheService) -> Json:
    llm = service.llm
    return {
        "default_generation_settings": {"params": _settings(llm, service.settings.defaults), "n_ctx": llm.ctx_size},
        "total_slots": llm.max_sequences,
        "model_alias": service.settings.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": llm.tokenizer.chat_template(),
    }


class _Completion(ResponseFormatter):
    def __init__(self, service: Service, body: NativeCompletion, prompts: list[Any], options: Json) -> None:
        self._llm, self._name, self._body, self._prompts = service.llm, service.settings.name, body, prompts
        self._settings = _settings(service.llm, options) | {"n_probs": body.n_probs, "stream": body.stream}
        self._made: Counter[int] = Counter()

    def whole(self, results: list[Result]) -> Json | list[Json]:
        replies = [
            self._last(index, result) | self._text(result, with_tokens=self._body.return_tokens)
            for index, result in enumerate(results)
        ]
        return replies if len(replies) > 1 else replies[0]

    def events(self, index: int, chunk: Chunk) -> Iterator[Json]:
        self._made[index] += len(chunk.token_ids)
        if chunk.token_ids or chunk.text:
            yield self._counts(index, self._made[index]) | {"stop": False} | self._text(chunk, with_tokens=True)
        if chunk.finish_reason:
            yield self._last(index, self.requests[index].result()) | {"content": "", "tokens": []}

    def _text(self, made: Chunk | Result, *, with_tokens: bool) -> Json:
        return {"content": made.text, "tokens": made.token_ids if with_tokens else [], **self._rows(made.logprobs)}

    def _rows(self, entries: list[TokenLogprobs] | None) -> Json:
        return {} if entries is None else {"completion_probabilities": logprobs.listed(self._llm.tokenizer, entries)}

    def _counts(self, index: int, made: int) -> Json:
        evaluated = self.requests[index].prompt_tokens
        return {"index": index, "id_slot": -1, "tokens_predicted": made, "tokens_evaluated": evaluated}

    def _last(self, index: int, result: Result) -> Json:
        prompt, made = self._prompts[index], len(result.token_ids)
        length = self.requests[index].prompt_tokens + made
        return self._counts(index, made) | {
            "stop": True,
            "stop_type": "word" if result.stop_string else "eos" if result.finish_reason == "stop" else "limit",
            "stopping_word": result.stop_string or "",
            "truncated": result.finish_reason == "length" and length >= self._llm.ctx_size,
            "has_new_line": "\n" in result.text,
            "tokens_cached": length - bool(made),
            "model": self._name,
            "prompt": prompt if isinstance(prompt, str) else self._decoded(prompt),
            "generation_settings": self._settings,
            "timings": result.timings,
        }

    def _decoded(self, tokens: list[int]) -> str:
        return b"".join(self._llm.tokenizer.token_bytes(token, special=True) for token in tokens).decode(
            errors="replace"
        )


def _settings(llm: LLM, options: Mapping[str, Any]) -> Json:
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
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
