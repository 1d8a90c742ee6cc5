"""The request bodies that routes share. They check types and names, and leave most ranges to the library.

A docstring on a class that a route takes would appear in /openapi.json.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, create_model, model_validator

from runtime_core import LLM
from runtime_core.options.generation import DRAFT_LENGTH_OPTIONS, OPTIONS, SAMPLING_OPTIONS
from runtime_core.server.failures import Failure

MAX_ALTERNATIVES = 100  # log-probabilities for one token
STREAM_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

# Options of OpenAI, llama-server and OpenVINO Model Server that would change the answer, with the values that do not.
# Any other unknown field is ignored, as those servers do.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(["include_stop_str_in_output", "post_sampling_probs", "response_fields", "image_data"], ()),
    **dict.fromkeys(["functions", "audio", "web_search_options", "grammar_lazy", "grammar_triggers"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"], ()),
    **dict.fromkeys(["mirostat", "dynatemp_range", "n_indent", "tree_depth", "diversity_penalty"], ()),
    **dict.fromkeys(["use_beam_search", "prompt_logprobs", "stop_token_ids", "bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "no_repeat_ngram_size", "top_a", "chat_template", "documents"], ()),
    **dict.fromkeys(["echo", "suffix", "continue_final_message"], ()),  # unless the route has such a field
    **dict.fromkeys(["best_of", "tfs_z", "length_penalty", "min_keep"], (1,)),
    **dict.fromkeys(["t_max_predict_ms", "adaptive_target", "thinking_budget_tokens"], (-1,)),
    "samplers": (["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek", "none"),
}
_MAX_BIASED_CHARACTERS = 100_000
_RANDOM_SEEDS = (-1, 2**32 - 1)  # the seeds with which llama-server's clients ask for a random one


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalise_json(cls, given: Any) -> Any:
        """Treat null as an absent field, and a number such as 2.0 as an integer."""
        if not isinstance(given, dict):
            return given
        whole = {name: int(value) for name, value in given.items() if isinstance(value, float) and value.is_integer()}
        return {name: value for name, value in given.items() if value is not None} | whole


class TranslatedBody(Body):
    """A request of another API. It also takes a chat completion's sampling options, and refuses what that refuses."""

    model_config = ConfigDict(extra="allow")

    def chat_options(self) -> dict[str, Any]:
        names = {*_DerivedFields.model_fields, *_UNSUPPORTED, "repeat_penalty", "grammar", "lora"} - {"n"}
        return {name: value for name, value in (self.model_extra or {}).items() if name in names}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class FailureBody(BaseModel):
    type: Literal["error"]
    error: Problem


Tokens = Annotated[list[int], Field(fail_fast=True)]
Prompt = str | Tokens
Stop = Annotated[str, Field(max_length=1000)]
BiasPairs = Annotated[list[Annotated[list[Any], Field(min_length=2, max_length=2)]], Field(fail_fast=True)]


class _LeadingFields(Body):
    """These fields precede the derived ones. Of several wrong fields, the first is the one that is reported."""

    model: str | None = None
    stream: bool = False
    n: int = Field(1, ge=1, le=128, validation_alias=AliasChoices("n", "n_cmpl"))
    max_tokens: int | None = Field(None, ge=-1, validation_alias=AliasChoices("max_tokens", "n_predict"))
    max_completion_tokens: int | None = Field(None, ge=-1)


def _sampling_fields() -> dict[str, Any]:
    """Return an optional field for each sampling option. Log-probabilities have another form in each route."""
    return {
        name: ((option.plain_type or option.type) | None, None)
        for name, option in SAMPLING_OPTIONS.items()
        if not name.endswith("logprobs") and name not in _LeadingFields.model_fields
    }


if TYPE_CHECKING:  # a type checker cannot follow a class that is made at run time
    _DerivedFields = _LeadingFields
else:
    _DerivedFields = create_model("_DerivedFields", __base__=_LeadingFields, **_sampling_fields())


class AdapterScale(Body):
    id: int  # as /lora-adapters lists it
    scale: float | None = None


class GenerationBody(_DerivedFields):
    """A request for answers. It restates an option only where HTTP has another name, range or form than Python."""

    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    typical_p: float | None = Field(None, validation_alias=AliasChoices("typical_p", "typ_p"))
    dry_sequence_breakers: Annotated[list[Stop], Field(max_length=64)] | None = None
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, Any] | BiasPairs | None = None  # untyped, or pydantic would list every wrong entry
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None
    response_format: dict[str, Any] | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    return_progress: bool = False
    lora: str | dict[str, Any] | Annotated[list[AdapterScale], Field(max_length=256)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, neutral_values in _UNSUPPORTED.items():
            if given.get(name) and given[name] not in neutral_values and name not in cls.model_fields:
                raise Failure(
                    400, f"{name} is not supported", remedy="leave it out", param=name, code="unsupported_parameter"
                )
        return given

    def options(self, llm: LLM, defaults: Mapping[str, Any], **more: Any) -> dict[str, Any]:
        """Return the keywords for `LLM.submit`: the server's defaults, overridden by the fields and then by `more`."""
        given = {name: getattr(self, name) for name in OPTIONS if hasattr(self, name)}
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        given |= {
            "max_tokens": None if most == -1 else most,
            "top_k": self.top_k and max(0, self.top_k),
            "seed": None if self.seed in _RANDOM_SEEDS else self.seed,
            "stop": [text for text in stops if text] or None,
            "logit_bias": self._biases(llm) or None,
            "response_format": self.response_format or None,
            "lora": self._adapters(llm),
        }
        if self.json_schema is not None:
            if (self.response_format or {}).get("type", "text") != "text":
                raise Failure(400, "json_schema and response_format both shape the answer", remedy="give one")
            given["response_format"] = {"type": "json_schema", "schema": self.json_schema}
        given = {name: value for name, value in (given | more).items() if value is not None}
        # A request that fixes the draft's length in either way replaces both defaults, or the two would conflict.
        replaced = DRAFT_LENGTH_OPTIONS if given.keys() & DRAFT_LENGTH_OPTIONS else ()
        return {name: value for name, value in defaults.items() if name not in replaced} | given

    def _adapters(self, llm: LLM) -> str | dict[str, Any] | None:
        """Return the adapters by name. A list is llama-server's form, in which an empty one leaves the default."""
        if not isinstance(self.lora, list):
            return self.lora
        names = list(llm.adapters)
        for each in self.lora:
            if not 0 <= each.id < len(names):
                cause = f"there is no adapter with the id {each.id}"
                raise Failure(400, cause, remedy="use an id from /lora-adapters", param="lora")
        return {names[each.id]: each.scale for each in self.lora} or None

    def _biases(self, llm: LLM) -> dict[Any, Any]:
        """Return the biases by token id. As in llama-server, a text stands for all its tokens, and false bans."""
        entries = self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias or ()
        if sum(len(key) for key, _ in entries if isinstance(key, str) and not key.isdigit()) > _MAX_BIASED_CHARACTERS:
            cause = f"logit_bias has over {_MAX_BIASED_CHARACTERS} characters of text"
            raise Failure(400, cause, remedy="use token ids", param="logit_bias")
        biases: dict[int, Any] = {}
        for key, bias in entries:
            if isinstance(key, int):
                tokens = [key]
            elif isinstance(key, str) and len(key) <= 1000:
                tokens = [int(key)] if key.isascii() and key.isdigit() and len(key) < 10 else llm.tokenize(key)
            else:
                raise Failure(400, f"logit_bias has {key!r:.40}", remedy="use token ids", param="logit_bias")
            biases |= dict.fromkeys(tokens, -math.inf if bias is False else bias)
        return biases


class PromptBody(GenerationBody):
    prompt: (
        Prompt
        | Annotated[list[Prompt], Field(max_length=2048, fail_fast=True)]
        | Annotated[list[int | Annotated[str, Field(max_length=2**20)]], Field(fail_fast=True)]
    )

    def prompts(self, llm: LLM) -> list[Any]:
        """Return each prompt `n` times. As in llama-server, a list that holds an id is one prompt, texts included."""
        given: Any = self.prompt
        if isinstance(given, str) or not given:
            return self.n * [given]
        if not any(isinstance(item, int) for item in given):
            return [prompt for prompt in given for _ in range(self.n)]
        tokens: list[int] = []
        for item in given:
            if isinstance(item, int):
                tokens.append(item)
            elif item and len(tokens) <= llm.ctx_size:  # a longer prompt is refused anyway
                tokens += llm.tokenize(item, add_special=not tokens)
        return self.n * [tokens]

    def options(self, llm: LLM, defaults: Mapping[str, Any], **more: Any) -> dict[str, Any]:
        return super().options(llm, {**defaults, "chat_template_kwargs": None}, **more)


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageURL(Body):
    url: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageURL | str


ContentPart = Annotated[TextPart | ImagePart, Field(discriminator="type")]  # no kind of part can name a file


class Function(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class Call(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    refusal: str | None = Field(None, exclude=True)
    images: list[Any] | None = None  # Ollama's form, which the model refuses with a remedy
    function_call: None = None  # the old form of `tool_calls`, which is refused

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}
        return {"content": self.refusal or ""} | message if self.role == "assistant" else message


class StreamOptions(Body):
    include_usage: bool = False


class Chat(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    n_probs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[dict[str, Any]] | None = Field(None, max_length=1000)
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    reasoning_format: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation(self) -> list[dict[str, Any]]:
        return [message.for_template() for message in self.messages]

    def options(self, llm: LLM, defaults: Mapping[str, Any], **more: Any) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise Failure(400, "top_logprobs needs logprobs", remedy="set that to true", param="top_logprobs")
        if self.reasoning_format == "none" and self.tools:
            cause = "reasoning_format none is not supported with tools"
            raise Failure(400, cause, remedy="leave it out", param="reasoning_format")
        arguments = self.model_dump(
            include={"reasoning_effort", "verbosity", "add_generation_prompt"}, exclude_none=True
        )
        if self.reasoning_effort == "none":
            arguments["enable_thinking"] = False
        arguments = {**(defaults.get("chat_template_kwargs") or {}), **arguments, **(self.chat_template_kwargs or {})}
        logprobs = (self.top_logprobs or self.n_probs) if self.logprobs or self.n_probs else None
        return super().options(llm, defaults, logprobs=logprobs, chat_template_kwargs=arguments)
