"""The options of a request. The command line's flags and the server's fields are derived from them.

To add an option, declare it in `SamplingOptions` and use it in `engine/sampling.py`. Type checkers cannot read a
derived class, so repeat its name and type in `GenerationOptions`; tests/test_options.py fails until the two agree.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

from runtime_core.errors import OptionError
from runtime_core.options import checks
from runtime_core.options.answers import AnswerOptions
from runtime_core.options.declaration import Check, declarations, option

LoRAChoice = str | Sequence[str] | Mapping[str, float | None]  # one adapter, several, or the scale of each


def _integer(least: int, most: float = math.inf) -> Check:
    return partial(checks.integer, least=least, most=most)


def _number(least: float, most: float) -> Check:
    return partial(checks.number, least=least, most=most)


def _check_logit_bias(name: str, value: object, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} is {value!r:.60}", remedy="use a dict from token ids to numbers")
    biases = {}
    for token, bias in value.items():
        token_id = checks.integer(f"a token in {name}", token, least=0, most=vocab_size - 1)
        biases[token_id] = checks.number(f"{name}[{token}]", bias, least=-math.inf, most=1e30)
    if len(biases) == vocab_size and max(biases.values()) < -1e30:
        raise OptionError(f"{name} bans every token", remedy="leave at least one")
    return biases


def _check_logprobs(name: str, value: object, vocab_size: int) -> int:
    return checks.integer(name, value, least=0, most=vocab_size)


def _check_stop(name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise OptionError(f"{name} is {value!r:.60}", remedy="use a non-empty string or a list of them")
    return tuple(strings)


def _check_lora(name: str, value: object) -> dict[str, float | None]:
    """A name alone stands for the scale with which its adapter was loaded."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Mapping | list | tuple):
        raise OptionError(f"{name} is {value!r:.60}", remedy="use an adapter's name, or a dict from names to scales")
    scales = names if isinstance(names, Mapping) else dict.fromkeys(checks.adapter_name(name, each) for each in names)
    return {
        checks.adapter_name(name, key): None if scale is None else checks.adapter_scale(f"{name}[{key!r}]", scale)
        for key, scale in scales.items()
    }


def adapter_scales(chosen: Mapping[str, float | None], loaded: Mapping[str, float]) -> tuple[float, ...]:
    """A request's scale for each of the loaded adapters, or none at all if it is for the base model."""
    if chosen and not loaded:
        raise OptionError("the request names an adapter, and none is loaded", remedy="load it with lora (--lora)")
    checks.known("adapter", chosen, loaded)
    scales = tuple(usual if (scale := chosen.get(name, 0.0)) is None else scale for name, usual in loaded.items())
    return scales if any(scales) else ()


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The options that decide how tokens are chosen and when the answer ends."""

    max_tokens: int | None = option(None, _integer(0), "Most tokens in an answer.")
    min_tokens: int = option(0, _integer(0), "No end token comes before this many tokens.")
    temperature: float = option(0.0, _number(0, 1e30), "0 always takes the likeliest token.")
    top_k: int = option(0, _integer(0), "Keep this many tokens; 0 keeps all.")
    top_p: float = option(1.0, _number(0, 1), "Keep this share of the probability.")
    min_p: float = option(0.0, _number(0, 1), "Keep tokens this likely, relative to the best.")
    typical_p: float = option(1.0, _number(0, 1), "Keep this share, of the tokens of most typical surprise.")
    top_n_sigma: float = option(
        -1.0, _number(-1e9, 1e9), "If positive, keep logits this many deviations from the best."
    )
    xtc_probability: float = option(0.0, _number(0, 1), "How often to exclude the top choices (XTC).")
    xtc_threshold: float = option(0.1, _number(0, 1), "The probability that makes a token a top choice.")
    repetition_penalty: float = option(1.0, _number(1e-9, 1e9), "Divides the logits of tokens already seen.")
    presence_penalty: float = option(0.0, _number(-1e9, 1e9), "Subtracted for a token already in the answer.")
    frequency_penalty: float = option(0.0, _number(-1e9, 1e9), "Subtracted for each time it is there.")
    repeat_last_n: int = option(-1, _integer(-1), "Those three penalties see this many last tokens; -1 is all.")
    dry_multiplier: float = option(0.0, _number(0, 1e9), "Penalise a token that would extend a repeated run (DRY).")
    dry_base: float = option(1.75, _number(1, 1e9), "That penalty's factor for each further repeated token.")
    dry_allowed_length: int = option(2, _integer(0), "The length of run at which it begins.")
    dry_penalty_last_n: int = option(-1, _integer(-1), "It sees this many last tokens; -1 is all.")
    dry_sequence_breakers: tuple[str, ...] = option(("\n", ":", '"', "*"), _check_stop)
    logit_bias: Mapping[int, float] = option({}, _check_logit_bias, "May be repeated.", needs_vocab_size=True)
    logprobs: int | None = option(None, _check_logprobs, needs_vocab_size=True)
    prompt_logprobs: int | None = option(None, _check_logprobs, needs_vocab_size=True)
    seed: int | None = option(None, _integer(-(2**63), 2**64 - 1), "Makes sampling repeatable.")
    stop: tuple[str, ...] = option((), _check_stop, "End before this text. May be repeated.")
    ignore_eos: bool = option(False, checks.flag, "Go on past end tokens.")
    cache_prompt: bool = option(True, checks.flag)
    num_assistant_tokens: int | None = option(None, _integer(0, 256), "Fix the draft's length; by default it adapts.")
    assistant_confidence_threshold: float | None = option(None, _number(0, 1), "Or draft while it is this sure.")


@dataclass(frozen=True, kw_only=True)
class Options(AnswerOptions, SamplingOptions):
    """All the options of one request, checked and with their defaults filled in."""

    lora: Mapping[str, float | None] = option({}, _check_lora)

    @classmethod
    def settle(cls, given: Mapping[str, Any], model_defaults: Mapping[str, Any], vocab_size: int) -> "Options":
        """Check the given options. One that is absent or None takes the model's default, or else the declared one."""
        checks.known("option", given, OPTIONS)
        values = {
            name: OPTIONS[name].checked(name, value, vocab_size) for name, value in given.items() if value is not None
        }
        if values.keys() >= DRAFT_LENGTH_OPTIONS:
            raise OptionError(
                "num_assistant_tokens and assistant_confidence_threshold both fix a draft's length", remedy="give one"
            )
        from_model = {
            name: OPTIONS[name].checked(f"the model's default {name}", value, vocab_size)
            for name, value in model_defaults.items()
            if name not in values and name != "logit_bias"
        }
        if banned := model_defaults.get("logit_bias"):  # as in transformers, an id beyond the vocabulary bans nothing
            from_model["logit_bias"] = {token: bias for token, bias in banned.items() if 0 <= token < vocab_size}
        return cls(**with_model_defaults(values, from_model))


class GenerationOptions(TypedDict, total=False):
    """The keywords of `LLM.generate` and the other methods that generate. One left at None takes its default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    top_n_sigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    cache_prompt: bool | None
    num_assistant_tokens: int | None
    assistant_confidence_threshold: float | None
    response_format: Mapping[str, Any] | type | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    grammar: str | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    lora: LoRAChoice | None


OPTIONS = declarations(Options)
SAMPLING_OPTIONS = declarations(SamplingOptions)
DRAFT_LENGTH_OPTIONS = frozenset({"num_assistant_tokens", "assistant_confidence_threshold"})  # a request takes one


def with_model_defaults(given: Mapping[str, Any], model_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a request's options over the model's defaults.

    Top-k, top-p and min-p mean nothing in greedy decoding, so giving one implies a temperature of 1 if none is set.
    So does turning on another of the samplers that choose among candidates.
    """
    others = given.get("typical_p", 1) < 1 or given.get("top_n_sigma", 0) > 0 or given.get("xtc_probability")
    implied = {"temperature": 1.0} if others or given.keys() & {"top_k", "top_p", "min_p"} else {}
    merged = {**implied, **model_defaults, **given}
    if "logit_bias" in model_defaults:  # the tokens that it suppresses stay so, unless the request names them
        merged["logit_bias"] = {**model_defaults["logit_bias"], **given.get("logit_bias", {})}
    return merged


def check_options(**options: Any) -> None:
    """Raise `OptionError` for generation options that no model would take."""
    Options.settle(options, {}, vocab_size=2**31)
