"""Fits a conversation and its options to gpt-oss's chat template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runtime_core.answers import history
from runtime_core.answers.forms import HARMONY, Layout
from runtime_core.answers.harmony import ANALYSIS, ASSISTANT, CHANNEL, COMMENTARY, END, FINAL
from runtime_core.answers.harmony.parser import HarmonyParser
from runtime_core.answers.learning import Render
from runtime_core.answers.preambles import Preambles
from runtime_core.answers.shown_tools import with_plain_schemas
from runtime_core.options import checks
from runtime_core.options.answers import AnswerOptions, Tools
from runtime_core.text import Message

# The model knows three efforts. OpenAI's and Anthropic's others become the nearest.
_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
_EFFORTS |= {"high": "high", "xhigh": "high", "max": "high"}


def harmony_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables, with an effort that the model knows."""
    effort = arguments.get("reasoning_effort") or ("medium" if _thinks(arguments) else "none")
    checks.known("reasoning_effort", [str(effort)], _EFFORTS)
    return {**arguments, "reasoning_effort": _EFFORTS[effort]}


def without_headers(message: Message) -> Message:
    """Split an earlier answer that was sent back as the model wrote it, which the template would refuse."""
    if message["role"] != "assistant" or not (message.get("content") or "").startswith((CHANNEL, HARMONY.marker)):
        return message
    reply = HarmonyParser(Layout(form=HARMONY)).push(message["content"], last=True)
    return {"reasoning_content": reply.reasoning, **message, "content": reply.content}


def render_harmony(apply: Render, messages: list[Message], *, tools: Tools | None) -> str:
    """The template takes one call in a turn, wants thinking as `thinking`, and has no commentary before a call."""
    preambles = Preambles()
    turns: list[Message] = []
    split = history.with_one_thing_a_turn(list(map(preambles.hidden, history.with_stray_results_as_text(messages))))
    for turn in split:
        if turn["role"] == "assistant" and not (turn["content"] or turn.get("tool_calls")):
            continue  # it would be an empty answer in the final channel
        thought = turn.get("reasoning_content") or turn.get("thinking")
        turns.append({key: turn[key] for key in turn if key != "thinking"} | ({"thinking": thought} if thought else {}))
    prompt = apply(turns or messages, tools=tools and with_plain_schemas(tools))
    return preambles.placed(prompt, before=ASSISTANT, written=lambda text: f"{ASSISTANT}{COMMENTARY}{text}{END}")


def opened(prompt: str, layout: Layout, options: AnswerOptions) -> tuple[str, Layout]:
    """Return the prompt and the layout for an answer that may have to begin past the analysis channel."""
    thinks = _thinks(options.chat_template_kwargs) and not options.grammar  # a grammar knows nothing of channels
    in_final = options.continue_final_message
    if not thinks and not in_final and prompt.endswith(ASSISTANT):
        in_final = not layout.names
        prompt += FINAL if in_final else f"{ANALYSIS}{END}{ASSISTANT}"
    return prompt, replace(layout, in_thought=False, in_final=in_final, may_think=thinks)


def _thinks(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("enable_thinking", arguments.get("reasoning_effort") != "none"))
