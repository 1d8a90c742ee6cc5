"""OpenAI's Responses API, translated to a chat completion."""

import itertools
import json
import secrets
import time
from collections.abc import Iterable
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from runtime_core import Request, Result
from runtime_core.server.failures import Failure
from runtime_core.server.responses import GenerationResponse, Json
from runtime_core.server.routes import CatalogDependency, ServiceDependency
from runtime_core.server.routes.bodies import STREAM_RESPONSES, Body, Chat, TranslatedBody
from runtime_core.server.routes.parts import Part, PartsFormatter, as_chat
from runtime_core.server.routes.responses_input import (
    as_function,
    as_messages,
    as_tool_choice,
    callable_tools,
    full_name,
)
from runtime_core.server.service import Service

router = APIRouter()

# For each kind of part, the stem of its events' types.
_EVENTS = {
    "thinking": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}


class TextConfig(Body):
    format: Json = Field(default={"type": "text"})
    verbosity: str | None = None


class Reasoning(Body):
    effort: str | None = None


class Responses(TranslatedBody):
    model: str | None = None
    input: str | Annotated[list[Json], Field(max_length=10_000, fail_fast=True)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(None, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Json] = Field([], max_length=1000, fail_fast=True)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool | None = None
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    metadata: Json = Field({})
    # These would change the answer, so only the values that do not are taken.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    conversation: None = None
    prompt: None = None
    context_management: list[Json] = Field([], max_length=0)
    include: list[str] = Field([], max_length=100)

    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def as_chat(self, items: list[Json]) -> Chat:
        if "message.output_text.logprobs" in self.include:
            raise Failure(400, "log-probabilities cannot be included", remedy="use a chat completion", param="include")
        return as_chat(
            self,
            **self.model_dump(include={"temperature", "top_p", "parallel_tool_calls"}),
            messages=[{"role": "system", "content": self.instructions}] * bool(self.instructions) + as_messages(items),
            max_tokens=self.max_output_tokens,
            tools=list(map(as_function, callable_tools(self.tools))) or None,
            tool_choice=as_tool_choice(self.tool_choice),
            response_format=self.text.format,
            verbosity=self.text.verbosity,
            reasoning_effort=self.reasoning.effort,
        )


@router.post("/responses", responses=STREAM_RESPONSES)
def responses(body: Responses, service: ServiceDependency) -> Response:
    items = [_stored_item(item, service) if item.get("type") == "item_reference" else item for item in body.items()]
    if body.previous_response_id:
        earlier = service.responses.get(body.previous_response_id)
        items = [*earlier["input"], *earlier["response"]["output"], *items]
    chat = body.as_chat(items)
    options = chat.options(service.llm, service.settings.defaults)
    return GenerationResponse(
        service, [chat.conversation()], options, _Formatter(service, body, items), stream=body.stream
    )


@router.get("/responses/{response_id}")
def stored_response(response_id: str, catalog: CatalogDependency) -> Json:
    return dict(catalog.responses.get(response_id)["response"])


def _stored_item(reference: Json, service: Service) -> Json:
    """An item's id has its response's id in it."""
    name = str(reference.get("id"))
    stored = service.responses.get(f"resp_{name.partition('_')[2].partition('_')[0]}")
    if not (found := [item for item in stored["response"]["output"] if item["id"] == name]):
        raise Failure(404, f"the item {name!r:.60} is not stored", remedy="send the item itself")
    return dict(found[0])


class _Formatter(PartsFormatter):
    def __init__(self, service: Service, body: Responses, items: list[Json]) -> None:
        super().__init__()
        self._store = service.responses if body.store else None
        self._items = items
        self._tools = {full_name(tool): tool for tool in callable_tools(body.tools)}
        self._numbers = itertools.count()
        echoed = body.model_dump(
            exclude={
                "input",
                "stream",
                "conversation",
                "prompt",
                "context_management",
                "include",
                *(body.model_extra or ()),
            }
        )
        self._common: Json = echoed | {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.settings.name,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def last_events(self, results: list[Result]) -> Iterable[Json]:
        response = self._body(results[0])
        yield self._event(f"response.{response['status']}", response=response)

    def failure_events(self, failure: Failure) -> Iterable[Json]:
        error = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": str(failure)}
        yield self._event("response.failed", response=self._common | {"status": "failed", "error": error})

    def _first_events(self) -> Iterable[Json]:
        return [self._event(f"response.{stage}", response=self._common) for stage in ("created", "in_progress")]

    def _opened(self, part: Part) -> Iterable[Json]:
        item: Json = self._item(part, "in_progress") | ({} if part.call else {"content": []})
        yield self._event("response.output_item.added", output_index=part.index, item=item)
        if not part.call:
            yield self._event_of(part, "response.content_part.added", part=_content(part))

    def _grown(self, part: Part, text: str) -> Iterable[Json]:
        if not self._is_custom(part):  # whose input is JSON until it is complete
            yield self._event_of(part, f"{_EVENTS[part.kind]}.delta", delta=text)

    def _closed(self, part: Part) -> Iterable[Json]:
        stem = _EVENTS[part.kind]
        if self._is_custom(part):
            yield self._event_of(part, "response.custom_tool_call_input.delta", delta=_custom_input(part))
            yield self._event_of(part, "response.custom_tool_call_input.done", input=_custom_input(part))
        elif part.call:
            yield self._event_of(part, f"{stem}.done", arguments=part.text, name=self._tools[part.call.name]["name"])
        else:
            yield self._event_of(part, f"{stem}.done", text=part.text)
            yield self._event_of(part, "response.content_part.done", part=_content(part))
        yield self._event("response.output_item.done", output_index=part.index, item=self._item(part, _status(part)))

    def _body(self, result: Result) -> Json:
        is_cut = result.finish_reason == "length"
        prompt, answer = self.requests[0].prompt_tokens, len(result.token_ids)
        response: Json = self._common | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(part, _status(part)) for part in self.parts],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": result.timings["cache_n"], "cache_write_tokens": 0},
                "output_tokens": answer,
                "output_tokens_details": {"reasoning_tokens": _thinking_tokens(self.requests[0])},
                "total_tokens": prompt + answer,
            },
        }
        if self._store:
            self._store.put(response["id"], {"input": self._items, "response": response})
        return response

    def _item(self, part: Part, status: str) -> Json:
        if part.call:
            tool = self._tools[part.call.name]
            call = {"id": self._id_of(part), "status": status, "call_id": part.call.id}
            call |= {key: tool[key] for key in ("name", "namespace") if key in tool}
            if self._is_custom(part):
                return {"type": "custom_tool_call", **call, "input": _custom_input(part)}
            return {"type": "function_call", **call, "arguments": part.text}
        common = {"id": self._id_of(part), "status": status, "content": [_content(part)]}
        if part.kind == "thinking":
            return {"type": "reasoning", "summary": [], **common}
        return {"type": "message", "role": "assistant", **common}

    def _id_of(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._common['id'].removeprefix('resp_')}_{part.index}"

    def _is_custom(self, part: Part) -> bool:
        return part.call is not None and self._tools[part.call.name]["type"] == "custom"

    def _event_of(self, owner: Part, kind: str, **fields: object) -> Json:
        place: Json = {"item_id": self._id_of(owner), "output_index": owner.index}
        place |= {} if owner.call else {"content_index": 0}
        return self._event(kind, **place, **fields, **({"logprobs": []} if "output_text" in kind else {}))

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _thinking_tokens(request: Request) -> int:
    """The tokens up to the last that gave some thinking."""
    chunks = list(request)
    last = max((index for index, chunk in enumerate(chunks) if chunk.reply and chunk.reply.reasoning), default=-1)
    return sum(len(chunk.token_ids) for chunk in chunks[: last + 1])


def _status(part: Part) -> str:
    return "incomplete" if part.is_cut else "completed"


def _custom_input(part: Part) -> str:
    try:
        return str(json.loads(part.text)["input"])
    except ValueError:  # the call has only begun, or was cut off, which its status says
        return ""


def _content(part: Part) -> Json:
    if part.kind == "thinking":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
