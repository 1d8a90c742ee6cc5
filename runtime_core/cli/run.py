"""`run`: one answer."""

import dataclasses
import sys
from typing import Annotated

import typer

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.answer import first_messages, read_images, user_message, write_answer
from runtime_core.cli.chat import converse
from runtime_core.cli.options import History, Images, Json, LoadingFlags, System, Text, TextFile, with_groups
from runtime_core.cli.sampling import SamplingFlags


@with_groups
def run(
    loading: LoadingFlags,
    sampling: SamplingFlags,
    words: Annotated[list[str] | None, typer.Argument(help="The prompt, in place of -p.", metavar="TEXT")] = None,
    prompt: Text = None,
    file: TextFile = None,
    system: System = None,
    image: Images = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: Json = False,
    history: History = True,
) -> None:
    """Answer one prompt, streamed. With no prompt, a terminal gets a chat.

    runtime-core run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    git log -5 | runtime-core run model.gguf -p "What changed?" -f -
    """
    if words:
        if prompt is not None:
            raise typer.BadParameter(f"{words[0]!r:.60} stands beside -p; put the whole prompt in quotes")
        prompt = " ".join(words)
    if prompt is None and not (file or raw or as_json) and sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        return converse(loading, sampling, system, image or [], keeps_history=history)
    options = sampling.keywords()
    template_flags = (system, image or None, loading.chat_template, options["chat_template_kwargs"])
    if raw and any(flag is not None for flag in template_flags):
        raise typer.BadParameter(
            "--system, --image, --reasoning and the --chat-template options need the template, which --raw skips"
        )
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
