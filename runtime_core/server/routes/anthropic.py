"""Anthropic's Messages API, translated to a chat completion."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from runtime_core import Result
from runtime_core.server.responses import GenerationResponse, Json
from runtime_core.server.routes import ServiceDependency
from runtime_core.server.routes.bodies import STREAM_RESPONSES, Body, Chat, TranslatedBody
from runtime_core.server.routes.parts import (
    Part,
    PartsFormatter,
    as_chat,
    as_content,
    image_part,
    unreadable,
    warn_of_hosted_tool,
)
from runtime_core.server.service import Service

router = APIRouter()

Blocks = str | Annotated[list[Json], Field(fail_fast=True)]

# Claude Code puts this header first in its system prompt. It changes each time, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str


class OutputConfig(Body):
    format: Json | None = None
    effort: str | None = None


class Messages(TranslatedBody):
    model: str | None = None
    messages: list[Turn] = Field(min_length=1, max_length=10_000, fail_fast=True)
    system: Blocks = ""
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop_sequences: list[str] | None = Field(None, max_length=64)
    tools: list[Json] = Field([], max_length=1000, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    mcp_servers: list[Json] = Field([], max_length=0)
    container: None = None

    def as_chat(self) -> Chat:
        tools = _Tools(self.tools)
        system = as_content(part for part in _parts(self.system, tools) if not str(part).startswith(_BILLING_HEADER))
        messages = [message for turn in self.messages for message in _messages_of(turn, tools)]
        choice = self.tool_choice
        choices: Json = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        return as_chat(
            self,
            **self.model_dump(include={"max_tokens", "temperature", "top_k", "top_p"}),
            messages=[{"role": "system", "content": system}] * bool(system) + messages,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            stop=self.stop_sequences,
            tools=tools.functions or None,
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            response_format=self.output_config.format or self.output_format,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=self.thinking and {"enable_thinking": self.thinking.type != "disabled"},
        )


@router.post("/v1/messages", responses=STREAM_RESPONSES)
def messages(body: Messages, service: ServiceDependency) -> Response:
    chat = body.as_chat()
    options = chat.options(service.llm, service.settings.defaults)
    return GenerationResponse(service, [chat.conversation()], options, _Formatter(service), stream=body.stream)


@router.post("/v1/messages/count_tokens")
def count_tokens(body: Messages, service: ServiceDependency) -> Json:
    chat, llm = body.as_chat(), service.llm
    prompt = llm.apply_chat_template(chat.conversation(), **chat.options(llm, service.settings.defaults))
    return {"input_tokens": len(service.tokenize(prompt, what="the prompt"))}


class _Tools:
    """A request's tools, as a chat's `functions`."""

    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []
        self._deferred: dict[str, Json] = {}
        for tool in tools:
            if (kind := tool.get("type") or "custom") != "custom":
                warn_of_hosted_tool(str(kind))
                continue
            described = {key: tool[key] for key in ("name", "description", "strict") if tool.get(key) is not None}
            self.functions.append(
                {"type": "function", "function": described | {"parameters": tool.get("input_schema")}}
            )
            if tool.get("defer_loading"):
                self._deferred[str(tool.get("name"))] = self.functions[-1]

    def load(self, name: object) -> str:
        """Describe a deferred tool where it is loaded. At the prompt's start, it would undo the cached prefix."""
        if not (tool := self._deferred.get(str(name))):
            return f"The tool {name} can now be called."
        tool["defer_loading"] = True
        return f"This tool can now be called: {json.dumps(tool['function'], ensure_ascii=False)}"


def _parts(content: object, tools: _Tools) -> Iterator[str | Json]:
    for block in content if isinstance(content, list) else [content]:
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                yield text
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                yield image_part(f"data:;base64,{data}")
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                yield image_part(url)
            case {"type": "tool_reference", "tool_name": name} | {"type": "tool_addition", "tool": {"name": name}}:
                yield tools.load(name)
            case {"type": "tool_removal", "tool": {"name": name}}:
                yield f"The tool {name} can no longer be called."
            case _:
                raise unreadable("a content block", block)


def _messages_of(turn: Turn, tools: _Tools) -> list[Json]:
    """A turn as chat messages: one for each tool result in it, and one for the rest."""
    results, calls, thoughts = [], [], []
    parts: list[str | Json] = []
    for block in turn.content if isinstance(turn.content, list) else [turn.content]:
        match block:
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": call_id, **rest}:
                result = list(_parts(rest.get("content") or "", tools))
                if rest.get("is_error") is True:
                    result[:1] = [f"Error: {result[0]}"] if isinstance(result[0], str) else ["Error:", result[0]]
                results.append({"role": "tool", "tool_call_id": call_id, "content": as_content(result)})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass  # only Anthropic can decrypt it
            case _:
                parts += _parts([block], tools)
    optional = {"tool_calls": calls or None, "reasoning_content": "\n".join(thoughts) or None}
    rest_of_turn = {"role": turn.role, "content": as_content(parts), **optional}
    return results + [rest_of_turn] * bool(parts or calls or not results)


class _Formatter(PartsFormatter):
    def __init__(self, service: Service) -> None:
        super().__init__()
        self._common = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._common["model"] = service.settings.name

    def last_events(self, results: list[Result]) -> Iterable[Json]:
        yield {"type": "message_delta", "delta": _ending(results[0]), "usage": self._usage(results[0])}
        yield {"type": "message_stop"}

    def _first_events(self) -> Iterable[Json]:
        usage = {"input_tokens": self.requests[0].prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": {**self._common, **empty}}

    def _opened(self, part: Part) -> Iterable[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _block(part)}

    def _grown(self, part: Part, text: str) -> Iterable[Json]:
        kind, key = _DELTAS[part.kind]
        yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}

    def _closed(self, part: Part) -> Iterable[Json]:
        yield {"type": "content_block_stop", "index": part.index}

    def _body(self, result: Result) -> Json:
        return {
            **self._common,
            "content": list(map(_block, self.parts)),
            **_ending(result),
            "usage": self._usage(result),
        }

    def _usage(self, result: Result) -> Json:
        """Anthropic's input tokens are only those that were not read from the cache."""
        cached = result.timings["cache_n"]
        inputs = {"input_tokens": self.requests[0].prompt_tokens - cached, "cache_read_input_tokens": cached}
        return inputs | {"cache_creation_input_tokens": 0, "output_tokens": len(result.token_ids)}


def _block(part: Part) -> Json:
    if part.call is None:
        return {"type": part.kind, part.kind: part.text} | ({"signature": ""} if part.kind == "thinking" else {})
    arguments: Any
    try:
        arguments = json.loads(part.text)
    except ValueError:  # the call has only begun, or was cut off, which `stop_reason` says
        arguments = {}
    return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": arguments}


def _ending(result: Result) -> Json:
    reason = "stop_sequence" if result.stop_string else _STOP_REASONS.get(result.finish_reason, "end_turn")
    return {"stop_reason": reason, "stop_sequence": result.stop_string}
