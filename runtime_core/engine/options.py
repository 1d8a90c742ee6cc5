"""A request's options, checked before it is admitted."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

from runtime_core.answers.options import AnswerOptions, check_response_format, check_tool_choice
from runtime_core.errors import OptionError
from runtime_core.options import checks
from runtime_core.text.template import check_arguments, check_tools


class GenerationOptions(TypedDict, total=False):
    """The keywords of `LLM.generate` and its kin. One left at None takes the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    num_assistant_tokens: int | None
    assistant_confidence_threshold: float | None
    cache_prompt: bool | None
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Options(AnswerOptions):
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    num_assistant_tokens: int | None = None
    assistant_confidence_threshold: float | None = None
    cache_prompt: bool = True

    @classmethod
    def settle(cls, given: Mapping[str, Any], model_defaults: Mapping[str, Any], vocab_size: int) -> "Options":
        rules = _rules(vocab_size)
        checks.known("option", given, rules)
        values = {name: rules[name](name, value) for name, value in given.items() if value is not None}
        if values.keys() >= {"num_assistant_tokens", "assistant_confidence_threshold"}:
            raise OptionError(
                "num_assistant_tokens and assistant_confidence_threshold both fix a draft's length", remedy="give one"
            )
        narrows_the_choice = not values.keys().isdisjoint({"top_k", "top_p", "min_p"})
        for name, value in model_defaults.items():
            if name not in values:
                values[name] = rules[name](f"the model's default {name}", value)
        if narrows_the_choice:  # which would mean nothing in greedy decoding
            values.setdefault("temperature", 1.0)
        return cls(**values)


def check_options(**options: Any) -> None:
    """Raise `OptionError` for generation options that no model would take."""
    Options.settle(options, {}, vocab_size=2**31)


def _rules(vocab_size: int) -> dict[str, Callable[[str, Any], Any]]:
    return {
        "max_tokens": partial(checks.integer, least=0),
        "temperature": partial(checks.number, least=0, most=1e30),
        "top_k": partial(checks.integer, least=0),
        "top_p": partial(checks.number, least=0, most=1),
        "min_p": partial(checks.number, least=0, most=1),
        "repetition_penalty": partial(checks.number, least=1e-9, most=1e9),
        "presence_penalty": partial(checks.number, least=-1e9, most=1e9),
        "frequency_penalty": partial(checks.number, least=-1e9, most=1e9),
        "logit_bias": partial(_logit_bias, vocab_size=vocab_size),
        "logprobs": partial(checks.integer, least=0, most=vocab_size),
        "seed": partial(checks.integer, least=-(2**63), most=2**64 - 1),
        "stop": _stop_strings,
        "ignore_eos": checks.flag,
        "num_assistant_tokens": partial(checks.integer, least=0, most=256),
        "assistant_confidence_threshold": partial(checks.number, least=0, most=1),
        "cache_prompt": checks.flag,
        "response_format": check_response_format,
        "tools": check_tools,
        "tool_choice": check_tool_choice,
        "parallel_tool_calls": checks.flag,
        "chat_template_kwargs": check_arguments,
    }


def _logit_bias(name: str, value: object, *, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} is {value!r:.60}", remedy="use a dict from token ids to numbers")
    biases = {
        checks.integer(f"a token in {name}", token, least=0, most=vocab_size - 1): checks.number(
            f"{name}[{token}]", bias, least=-math.inf, most=1e30
        )
        for token, bias in value.items()
    }
    if len(biases) == vocab_size and max(biases.values()) < -1e30:
        raise OptionError(f"{name} bans every token", remedy="leave at least one")
    return biases


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise OptionError(f"{name} is {value!r:.60}", remedy="use a non-empty string or a list of them")
    return tuple(strings)
