"""`chat`: a conversation in the terminal."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Images, LoadingFlags, System, with_groups
from runtime_core.cli.run import first_messages, read_images, user_message, write_answer
from runtime_core.cli.sampling import SamplingFlags

_HELP = "Ctrl-C stops an answer, /clear starts afresh, /exit or Ctrl-D leaves. End a line with \\ to go on below."


@with_groups
def chat(loading: LoadingFlags, sampling: SamplingFlags, system: System = None, image: Images = None) -> None:
    """Hold a conversation in the terminal."""
    options = sampling.keywords()
    options["lora"] = [adapter.name for adapter in loading.adapters()]
    images = read_images(image or [])  # for the next message
    with contextlib.suppress(ImportError):  # Windows' console edits lines itself
        import readline  # noqa: F401  (gives `input` line editing and history)
    with loading.load() as llm:
        messages = first_messages(system)
        trial = [*messages, {"role": "user", "content": "Hello"}]  # so that a bad template fails before any typing
        llm.tokenizer.apply_chat_template(trial, **options["chat_template_kwargs"] or {})
        if sys.stdin.isatty():
            terminal.note(f"Running on {llm.device}. {_HELP}" + " /image FILE shows a picture." * llm.sees_images)
        while (line := _read_turn()) not in (None, "/exit"):
            try:
                if line == "/clear":
                    messages, images = first_messages(system), []
                elif line.partition(" ")[0] == "/image":
                    images += read_images([_typed_path(line.removeprefix("/image"))])
                elif line:
                    asked, images = [*messages, user_message(line, images)], []
                    messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, options)}]
            except runtime_core.PromptError as error:
                terminal.note(f"error: {error}; /clear starts afresh")


def _read_turn() -> str | None:
    """Read the user's next message. Return None at the end of input, and an empty string after Ctrl-C."""
    first, further = ("> ", ". ") if sys.stdin.isatty() else ("", "")
    try:
        text = input(first)
        while text.endswith("\\"):
            text = f"{text[:-1]}\n{input(further)}"
    except (EOFError, KeyboardInterrupt) as ending:
        terminal.write("\n" if first else "")
        return None if isinstance(ending, EOFError) else ""
    return text.strip()


def _typed_path(text: str) -> Path:
    """A terminal quotes the path of a file that is dropped into it, or escapes its spaces and brackets."""
    if not (path := text.strip(" '\"")):
        raise runtime_core.PromptError("/image needs a file", remedy="type /image FILE")
    return Path(path if os.name == "nt" or os.path.exists(path) else re.sub(r"\\(.)", r"\1", path))


def _answer(llm: "runtime_core.LLM", messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
    """Stream an answer, and return the text that was shown. Ctrl-C ends it early."""
    pieces: list[str] = []
    with contextlib.suppress(KeyboardInterrupt):
        write_answer(llm, messages, options, pieces)
    return "".join(pieces)
