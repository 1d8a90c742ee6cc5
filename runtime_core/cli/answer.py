"""What `run` and `chat` share: a user's message, and its answer streamed to the terminal."""

import contextlib
import os
from pathlib import Path
from typing import Any

import runtime_core
from runtime_core.cli import terminal

_CHANNEL = "<|channel"  # how gpt-oss and Gemma 4 begin an answer that has headers, which no script wants


def write_answer(llm: "runtime_core.LLM", request: Any, options: dict[str, Any], shown: list[str]) -> None:
    """Stream an answer. A terminal shows thinking apart, on standard error, and a script gets the text as it is.

    Each piece of the answer is appended to `shown` too, so that Ctrl-C does not lose it.
    """
    tokens = 0
    is_thinking = False
    sorts_thinking = terminal.is_terminal()
    with contextlib.closing(llm.stream(request, **options)) as chunks:
        try:
            for chunk in chunks:
                tokens += len(chunk.token_ids)
                sorts_thinking |= chunk.text.startswith(_CHANNEL) and not any(shown)
                reply = chunk.reply if sorts_thinking else None
                if reply and reply.reasoning:
                    terminal.write_aside(("" if is_thinking else "Thinking: ") + reply.reasoning)
                    is_thinking = True
                text = reply.content if reply else chunk.text
                if text and is_thinking:
                    terminal.write_aside("\n\n")
                    is_thinking = False
                shown.append(text)
                terminal.write(text)
        finally:
            if is_thinking:
                terminal.write_aside("\n")
            terminal.write("\n" if shown else "")
    if chunk.finish_reason == "length" and tokens != options["max_tokens"]:
        terminal.note(f"the context of {llm.ctx_size} tokens is full; raise --ctx-size for a longer answer")
    elif chunk.finish_reason == "length" and is_thinking:
        terminal.note(f"the model was still thinking after {tokens} tokens; raise -n, or give --reasoning off")


def first_messages(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def read_images(paths: list[Path]) -> list[bytes]:
    """Read the files at once, so that a wrong path fails before the model loads, and a chat keeps what it was shown."""
    try:
        return [Path(os.path.expanduser(path)).read_bytes() for path in paths]
    except OSError as error:
        raise runtime_core.PromptError(
            f"cannot read {error.filename}: {error.strerror}", remedy="check the path"
        ) from error


def user_message(text: str, images: list[bytes]) -> dict[str, Any]:
    """The images come before the text, which is how the models were trained."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
