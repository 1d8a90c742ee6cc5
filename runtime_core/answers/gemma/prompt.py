"""Fits a conversation to Gemma 4's chat template, in which calls, results and the answer are all one turn."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any

from runtime_core.answers import history
from runtime_core.answers.forms import GEMMA4
from runtime_core.answers.learning import Render
from runtime_core.answers.preambles import Preambles
from runtime_core.answers.shown_tools import with_plain_schemas
from runtime_core.options.answers import Tools
from runtime_core.text import Message

# The template leaves out a property with one of these names, so each is shown with a suffix that is then removed.
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_SUFFIX = f" qz{secrets.token_hex(8)}zq"
_RESULT_END = "<tool_response|>"


def render_gemma(apply: Render, messages: list[Message], *, tools: Tools | None, source: str) -> str:
    """The template would put a call's preamble after the result, and leave a turn open or unopened in some orders."""
    preambles = Preambles()
    turns = list(map(preambles.hidden, _whole_turns(history.with_stray_results_as_text(messages))))
    if "tool_responses" in source:  # the first templates know results in no other form
        turns = _with_results_in_their_calls(turns)
    shown = tools and with_plain_schemas(tools, rename=lambda key: key + _SUFFIX * (key in _KEYWORDS))
    prompt = preambles.placed(apply(turns, tools=shown), before=GEMMA4.marker)
    return prompt.replace(_SUFFIX, "").replace(f"{_RESULT_END}<|turn>model\n", _RESULT_END)


def _whole_turns(messages: list[Message]) -> Iterator[Message]:
    """Join an assistant's text to its next message, and close a turn that ends with a result."""
    earlier = ""
    for message, following in itertools.pairwise([*messages, {"role": None}]):
        if earlier:
            message = {**message, "content": "\n\n".join(filter(None, [earlier, message["content"]]))}
            earlier = ""
        if message["role"] == following["role"] == "assistant" and not message.get("tool_calls"):
            earlier = message["content"]
            continue
        yield message
        if message["role"] == "tool" and following["role"] in ("user", "system"):
            yield {"role": "assistant", "content": ""}


def _with_results_in_their_calls(messages: list[Message]) -> list[Message]:
    turns: list[Any] = []
    unanswered: list[Any] = []
    for message in messages:
        if message["role"] != "tool":
            turns.append(dict(message))
            unanswered = list(message.get("tool_calls") or ())
            continue
        call = next((each for each in unanswered if each["id"] == message.get("tool_call_id")), unanswered[0])
        unanswered.remove(call)
        result = {"name": call["function"]["name"], "response": message["content"]}
        turns[-1]["tool_responses"] = [*turns[-1].get("tool_responses", ()), result]
    return turns
