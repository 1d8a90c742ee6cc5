"""`embed`: a vector for each text."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import runtime_core
from runtime_core.cli import files, terminal
from runtime_core.cli.options import Json, LoadingFlags, with_groups


@with_groups
def embed(
    loading: LoadingFlags,
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help="A text. Repeat it for more.")] = None,
    file: Annotated[Path | None, Option("--file", "-f", help="A text on each line; - is standard input.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write a NumPy .npy file instead.")] = None,
    dimensions: Annotated[int | None, Option(min=1, help="Keep only each vector's first values.")] = None,
    normalize: Annotated[bool, Option(help="Scale each vector to length 1.")] = True,
    truncate: Annotated[bool, Option("--truncate", help="Cut a text that is too long, and do not refuse it.")] = False,
    prompt_name: Annotated[str | None, Option(help="One of the model's prompts, such as query.")] = None,
    as_json: Json = False,
) -> None:
    """Print each text's vector as a line of JSON.

    runtime-core embed sentence-transformers/all-MiniLM-L6-v2 -p "A cat" -p "A dog"
    """
    from tqdm import tqdm  # slow to import, like NumPy

    if output and as_json:
        raise typer.BadParameter("give only one of --output and --json")
    texts = [*(prompt or []), *(_lines(file) if file or not prompt else [])]
    if not texts:
        raise runtime_core.PromptError("there are no texts", remedy="give some with -p TEXT or -f FILE")
    counts: list[int] = []
    if prompt and not file:
        terminal.mention_unused_input()
    destination = files.replacing(output) if output else contextlib.nullcontext()
    with destination as saved, loading.load() as llm:  # in this order, so that a wrong path fails before the work
        with tqdm(total=len(texts), desc="Embedding", unit=" texts", delay=1, leave=False, disable=None) as bar:

            def progress(tokens: int) -> None:
                counts.append(tokens)
                bar.update()

            vectors = llm.embed(
                texts,
                normalize=normalize,
                dimensions=dimensions,
                truncate=truncate,
                prompt_name=prompt_name,
                progress=progress,
            )
        if saved:
            import numpy as np

            np.save(saved, vectors)
        elif as_json:
            terminal.write_json({"embeddings": vectors.tolist(), "tokens": counts, "device": llm.device})
        else:
            for vector in vectors:
                terminal.write_json(vector.tolist())


def _lines(file: Path | None) -> list[str]:
    """An empty line is a text too, so that vector n always belongs to line n."""
    text = terminal.read_text(None, file)
    end = "\n" if "\n" in text else "\r"  # some programs on macOS still end their lines so
    return text.removesuffix(end).split(end) if text else []
