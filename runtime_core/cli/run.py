"""`run`: one answer."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Images, Json, LoadingFlags, System, Text, TextFile, with_groups
from runtime_core.cli.sampling import SamplingFlags


@with_groups
def run(
    loading: LoadingFlags,
    sampling: SamplingFlags,
    prompt: Text = None,
    file: TextFile = None,
    system: System = None,
    image: Images = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: Json = False,
) -> None:
    """Answer one prompt, streamed."""
    template_flags = (system, image or None, loading.chat_template, sampling.values["chat_template_kwargs"])
    if raw and any(flag is not None for flag in template_flags):
        raise typer.BadParameter(
            "--system, --image and the --chat-template options need the template, which --raw skips"
        )
    options = sampling.keywords()
    options["lora"] = [adapter.name for adapter in loading.adapters()]
    text = terminal.read_text(prompt, file)
    if not text:
        raise runtime_core.PromptError("the prompt is empty", remedy="give some text with -p TEXT or -f FILE")
    request = text if raw else [*first_messages(system), user_message(text, read_images(image or []))]
    with loading.load() as llm:
        if as_json:
            result = llm.generate_batch([request], **options)[0]
            return terminal.write_json(dataclasses.asdict(result) | {"device": llm.device})
        write_answer(llm, request, options, [])


def write_answer(llm: "runtime_core.LLM", request: Any, options: dict[str, Any], shown: list[str]) -> None:
    """Stream an answer to standard output. Each piece is appended to `shown` too, so that Ctrl-C does not lose it."""
    tokens = 0
    with contextlib.closing(llm.stream(request, **options)) as chunks:
        try:
            for chunk in chunks:
                tokens += len(chunk.token_ids)
                shown.append(chunk.text)
                terminal.write(chunk.text)
        finally:
            terminal.write("\n" if shown else "")
    if chunk.finish_reason == "length" and tokens != options["max_tokens"]:
        terminal.note(f"the context of {llm.ctx_size} tokens is full; raise --ctx-size for a longer answer")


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
