"""`run`: one answer."""

import contextlib
import dataclasses
from typing import Annotated, Any

import typer

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Json, Loading, Sampling, System, Text, TextFile, with_groups


@with_groups
def run(
    loading: Loading,
    sampling: Sampling,
    prompt: Text = None,
    file: TextFile = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: Json = False,
) -> None:
    """Answer one prompt, streamed."""
    if raw and (system, loading.chat_template, sampling.chat_template_kwargs) != (None, None, None):
        raise typer.BadParameter("--system and the --chat-template options need the template, which --raw skips")
    options, text = sampling.keywords(), terminal.read_text(prompt, file)
    if not text:
        raise runtime_core.PromptError("the prompt is empty", remedy="give some text with -p TEXT or -f FILE")
    request = text if raw else [*opening(system), {"role": "user", "content": text}]
    with loading.load() as llm:
        if as_json:
            result = llm.generate_batch([request], **options)[0]
            return terminal.write_json(dataclasses.asdict(result) | {"device": llm.device})
        write_answer(llm, request, options, [])


def write_answer(llm: "runtime_core.LLM", request: Any, options: dict[str, Any], shown: list[str]) -> None:
    """Stream an answer to standard output, and into `shown`, where it survives a Ctrl-C."""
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


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
