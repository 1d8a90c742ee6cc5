"""Ollama's requests, and their translation to a chat completion or a completion."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from runtime_core.server.failures import Failure
from runtime_core.server.responses import Json
from runtime_core.server.routes.bodies import MAX_ALTERNATIVES, Body, Chat, PromptBody, TranslatedBody
from runtime_core.server.routes.parts import as_chat, as_content, image_part, translated

Images = Annotated[list[str], Field(fail_fast=True)]  # in base64

# The options that no request can change here: the values that ask for no change, and the flag of `serve` that does.
_FIXED_OPTIONS: Mapping[str, tuple[tuple[Any, ...], str]] = {
    "num_batch": ((), "--max-step-tokens"),
    "num_gpu": ((-1,), "--n-gpu-layers"),
    "main_gpu": ((0,), "--device"),
    "num_thread": ((0,), "--threads"),
    "f16_kv": ((True,), "--kv-type"),
    "draft_num_predict": ((), "--num-assistant-tokens"),
    "num_keep": ((0,), ""),  # no context is ever shifted
    **dict.fromkeys(["use_mmap", "penalize_newline"], ((True,), "")),
    **dict.fromkeys(["numa", "low_vram", "logits_all", "vocab_only", "use_mlock", "embedding_only"], ((False,), "")),
}
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = f"({_NUMBER})({'|'.join(_UNIT_SECONDS)})"
_FOR_EVER_SECONDS = 1e9


class Options(TranslatedBody):
    num_ctx: int = Field(default=0, ge=0)
    num_predict: int = -1

    def refuse_fixed(self) -> None:
        for name, (neutral_values, flag) in _FIXED_OPTIONS.items():
            if name in (given := self.model_extra or {}) and given[name] not in neutral_values:
                raise _unsupported(name, "leave it out" + f", or start the server with {flag}" * bool(flag))

    def check_context(self, ctx_size: int, trained: float) -> None:
        """As in Ollama, `num_ctx` asks for at most the context that the model was trained for."""
        if min(self.num_ctx, trained) > ctx_size:
            cause = f"num_ctx is {self.num_ctx}, and the model's context holds {ctx_size}"
            raise Failure(400, cause, remedy="lower it, or raise --ctx-size", param="num_ctx")


class ModelRequest(Body):
    model: str | None = None
    options: Options = Options()
    keep_alive: float | str | None = None

    def seconds_to_keep(self) -> float | None:
        """`keep_alive` is seconds, or a duration as Go writes one. If it is negative, the model stays for ever."""
        if self.keep_alive is None:
            return None
        seconds = _duration(self.keep_alive) if isinstance(self.keep_alive, str) else self.keep_alive
        return seconds if 0 <= seconds < _FOR_EVER_SECONDS else math.inf


class EmbedRequest(ModelRequest):
    input: str | Annotated[list[str], Field(fail_fast=True)] = ""
    truncate: bool = True  # as in Ollama, unlike the other routes
    dimensions: int | None = None

    def texts(self) -> list[str]:
        """No text, if the request only loads the model."""
        return self.input if isinstance(self.input, list) else [self.input] * bool(self.input)


class EmbeddingRequest(ModelRequest):
    prompt: str = ""  # empty if the request only loads the model
    truncate: bool = False


class AnswerRequest(ModelRequest):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    truncate: Literal[False] = False  # a prompt that is too long is refused
    shift: Literal[False] = False

    def _common_fields(self) -> Json:
        self.options.refuse_fixed()
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs", remedy="set that to true", param="top_logprobs")
        return {
            "max_tokens": self.options.num_predict if self.options.num_predict > 0 else None,
            "response_format": {"type": "json_object"} if self.format == "json" else None,
            "json_schema": self.format if isinstance(self.format, dict) else None,
        }

    def _as_chat(self, messages: list[Json], **fields: Any) -> Chat:
        return as_chat(
            self.options,
            **self._common_fields(),
            **fields,
            messages=messages,
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            chat_template_kwargs=None if self.think is None else {"enable_thinking": self.think not in (False, "none")},
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
        )


class Function(Body):
    name: str
    arguments: Json = Field({})


class Call(Body):
    id: str | None = None
    function: Function


class Message(Body):
    role: str
    content: str = ""
    thinking: str | None = None
    images: Images = Field([])
    tool_calls: list[Call] = Field([], max_length=1000, fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str | None = None

    @field_validator("role")
    @classmethod
    def _in_any_case(cls, role: str) -> str:
        return role.lower()


class ChatRequest(AnswerRequest):
    messages: list[Message] = Field([], max_length=10_000, fail_fast=True)
    tools: list[Json] = Field([], max_length=1000, fail_fast=True)

    def translate(self) -> Chat | None:
        """None for a request that only loads or unloads the model. A last message of the assistant's is continued."""
        if not self.messages:
            return None
        last = self.messages[-1]
        return self._as_chat(
            list(_chat_messages(self.messages)),
            tools=[{"type": "function"} | tool for tool in self.tools] or None,
            continue_final_message=last.role == "assistant" and bool(last.content) and not last.tool_calls,
        )


class GenerateRequest(AnswerRequest):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Images = Field([])
    raw: bool = False
    # These are refused.
    template: str = ""
    context: list[int] = Field([], fail_fast=True)
    width: None = None
    height: None = None
    steps: None = None

    def translate(self) -> Chat | PromptBody | None:
        """None for a request that only loads or unloads the model."""
        if self.template:
            raise _unsupported("template", "send raw, or start the server with --chat-template")
        if self.context:
            raise _unsupported("context", "send the conversation to /api/chat")
        if not (self.prompt or self.suffix or self.images):
            return None
        if not (self.raw or self.suffix):
            system = [{"role": "system", "content": self.system}] * bool(self.system)
            return self._as_chat([*system, {"role": "user", "content": _content(self.prompt, self.images)}])
        for name in ("system", "images", "think"):
            if getattr(self, name):
                cause = f"{name} needs the chat template, which raw and suffix leave out"
                raise Failure(400, cause, remedy="send only one of them", param=name)
        return translated(PromptBody, self.options, **self._common_fields(), prompt=self.prompt)


def _chat_messages(messages: list[Message]) -> Iterator[Json]:
    """Without ids, a result answers its tool's earliest open call, or any tool's if it names none."""
    ids = (f"call{number:05}" for number in itertools.count())
    unanswered: dict[str, str] = {}  # the tools of the last turn's calls, by id
    for message in messages:
        fields: Json = {"role": message.role, "content": _content(message.content, message.images)}
        fields["reasoning_content"] = message.thinking or None
        if message.tool_calls:
            calls = {call.id or next(ids): call.function for call in message.tool_calls}
            unanswered = {call_id: function.name for call_id, function in calls.items()}
            fields["tool_calls"] = [{"id": key, "function": function.model_dump()} for key, function in calls.items()]
        elif message.role == "tool":
            fitting = (call_id for call_id, name in unanswered.items() if (message.tool_name or name) == name)
            call_id = message.tool_call_id or next(fitting, None) or next(ids)
            fields |= {"tool_call_id": call_id, "name": unanswered.pop(call_id, message.tool_name)}
        yield fields


def _content(text: str, images: list[str]) -> str | list[Json]:
    """Images come before the text, as in Ollama's prompts."""
    return as_content([*(image_part(f"data:;base64,{data}") for data in images), *filter(None, [text])])


def _duration(text: str) -> float:
    if len(text) < 100 and re.fullmatch(f"[-+]?({_NUMBER})", text):
        return float(text)
    if len(text) < 100 and re.fullmatch(f"[-+]?({_TERM})+", text):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_TERM, text))
        return -seconds if text.startswith("-") else seconds
    raise Failure(400, f"keep_alive is {text!r:.40}", remedy="use seconds, or a form like 1h30m", param="keep_alive")


def _unsupported(name: str, remedy: str) -> Failure:
    return Failure(400, f"{name} is not supported", remedy=remedy, param=name, code="unsupported_parameter")
