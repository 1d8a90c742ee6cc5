"""`perplexity`: how well a model predicts a text, and how far it strays from a base model, as llama.cpp measures."""

import contextlib
import dataclasses
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Json, LoadingFlags, with_groups

_CONTEXT = 512
_LEAST_CONTEXT = 8
_LOGITS_AT_ONCE = 2**24  # 64 MiB
_PIECE = 2**15  # characters that are tokenized at once, since the tokenizer takes some hundred bytes for each
_MARGIN = 256  # characters on each side of a cut between pieces, within which it could change a token
_WORD_END = re.compile(r"(?<=[^\W\d])\W")


@with_groups
def perplexity(
    loading: LoadingFlags,
    file: Annotated[Path, Option("--file", "-f", help="The text; - is standard input.", show_default=False)],
    chunks: Annotated[
        int | None, Option(min=1, help="Score only the first chunks. Each has -c tokens, or 512.")
    ] = None,
    base: Annotated[
        str | None, Option(help="Measure KL divergence from this model, taken as it is stored.", metavar="MODEL")
    ] = None,
    base_device: Annotated[
        str | None, Option(help="By default, the model's. Without --base, the model there is the base.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity on a text, and KL divergence from a second model.

    runtime-core perplexity model-Q4_K_M.gguf -f text.txt --base model-F16.gguf
    """
    context = loading.ctx_size or _CONTEXT
    if context < _LEAST_CONTEXT:
        raise BadParameter(f"a chunk needs at least {_LEAST_CONTEXT} tokens", param_hint="--ctx-size")
    if loading.draft:
        raise BadParameter("no text is generated, so leave the draft out", param_hint="--draft")
    text = terminal.read_text(None, file).removesuffix("\n")

    # The tokenizers come first, so that a mistake does not wait for the weights.
    tokenizer = runtime_core.Tokenizer(loading.model)
    tokens = _whole_chunks(tokenizer, text, context, chunks)
    if base is not None:
        _check_vocabularies(tokenizer, base, max(tokens))
    bos = tokenizer.frame().before
    del text, tokenizer

    loading = dataclasses.replace(
        loading,
        ctx_size=context,
        prefix_cache_tokens=context if loading.prefix_cache_tokens is None else loading.prefix_cache_tokens,
        mmproj_auto=loading.mmproj_auto or bool(loading.mmproj),
    )
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(loading.load())]
        report: dict[str, Any] = {"model": loading.model, "device": models[0].device}
        if base is not None or base_device is not None:
            models.append(stack.enter_context(_load_base(loading, base or loading.model, base_device)))
            report |= {"base": base or loading.model, "base_device": models[1].device}
        report |= {"ctx_size": context, "chunks": len(tokens) // context} | _score(models, tokens, context, bos)
    if as_json:
        return terminal.write_json(report)
    terminal.write_table(_rows(report))


def _whole_chunks(tokenizer: "runtime_core.Tokenizer", text: str, context: int, chunks: int | None) -> Sequence[int]:
    """Return the tokens of the text's first chunks, or of all that are whole."""
    tokens = array("i", tokenizer.frame().before)
    for piece in _tokenize_in_pieces(tokenizer.encode, text):
        tokens.extend(piece)
        if chunks and len(tokens) >= chunks * context:
            return tokens[: chunks * context]
    if len(tokens) < context:
        raise runtime_core.PromptError(
            f"the text has {len(tokens)} tokens, and one chunk needs {context}",
            remedy="give a longer text, or a smaller --ctx-size",
        )
    return tokens[: len(tokens) // context * context]


def _tokenize_in_pieces(encode: Callable[[str], list[int]], text: str) -> Iterator[list[int]]:
    """Yield the tokens of `encode(text)`, cutting the text at ends of words that no token spans."""

    def lead_to(cut: int) -> list[int]:
        return encode(text[max(0, cut - _MARGIN) : cut])

    def is_clean(cut: int) -> bool:
        lead = lead_to(cut)
        return encode(text[cut - _MARGIN : cut + _MARGIN])[: len(lead)] == lead

    start = 0
    while start < len(text):
        cuts = (match.start() for match in _WORD_END.finditer(text, start + _PIECE))
        end = next(filter(is_clean, cuts), len(text))
        # A piece is encoded behind its lead, since some tokenizers put a space before a text's first word.
        yield encode(text[max(0, start - _MARGIN) : end])[len(lead_to(start)) :]
        start = end


def _check_vocabularies(tokenizer: "runtime_core.Tokenizer", base: str, highest_token: int) -> None:
    other = runtime_core.Tokenizer(base)
    difference = tokenizer.difference_from(other)
    if difference or highest_token >= other.vocab_size:
        raise runtime_core.ModelError(
            f"{base} has another vocabulary than the model: {difference or f'it lacks token {highest_token}'}",
            remedy="give --base a model with the same tokenizer",
        )


def _load_base(loading: LoadingFlags, model: str, device: str | None) -> "runtime_core.LLM":
    """The base gets no option that changes a model's arithmetic on purpose, since those are what is being judged."""
    keywords = loading.keywords()
    shared = ["ctx_size", "threads", "prefix_cache_tokens", "max_step_tokens"]
    placement = ["device", "n_gpu_layers", "cpu_moe"]
    chosen = {name: keywords[name] for name in placement} if device is None else {"device": device}
    return runtime_core.LLM(model, mmproj=False, **{name: keywords[name] for name in shared}, **chosen)


def _score(models: list["runtime_core.LLM"], tokens: Sequence[int], context: int, bos: list[int]) -> dict[str, Any]:
    """Score the second half of each chunk, so that every scored token has half a chunk before it.

    A chunk's logits are fetched a slice at a time. Each call finds the earlier tokens' KV in the prefix cache.
    """
    from tqdm import tqdm  # slow to import, like NumPy

    from runtime_core.cli.perplexity_statistics import Scores

    scores = Scores()
    fitting = max(1, _LOGITS_AT_ONCE // models[0].vocab_size)
    rows = 2 ** (fitting.bit_length() - 1)  # so that a slice ends with a KV block, and nothing is computed twice
    with tqdm(range(0, len(tokens), context), desc="Scoring", unit=" chunks", disable=None) as bar:
        for start in bar:
            chunk = [*bos, *tokens[start + len(bos) : start + context]]
            for first in range(context // 2, context - 1, rows):
                end = min(first + rows, context - 1)
                logits = (llm.logits(chunk[:end], last=end - first, lora=list(llm.adapters)) for llm in models)
                scores.add(chunk[first + 1 : end + 1], *logits)
            bar.set_postfix_str(f"perplexity {scores.perplexity()['value']:.4f}", refresh=False)
    return scores.summary()


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def figure(name: str, form: str) -> str:
        return f"{report[name]['value']:{form}} +/- {report[name]['uncertainty']:{form}}"

    yield "Model", f"{report['model']} on {report['device']}"
    yield "Scored", f"{report['scored_tokens']} of {report['chunks']} x {report['ctx_size']} tokens"
    yield "Perplexity", figure("perplexity", ".4f")
    if "base" in report:
        yield "Base", f"{report['base']} on {report['base_device']}"
        yield "Base's perplexity", figure("base_perplexity", ".4f")
        yield "Perplexity ratio", figure("perplexity_ratio", ".6f")
        yield "KL divergence", figure("kl_divergence", ".6f")
        yield from ((f"  {name}", f"{value:.6f}") for name, value in report["kl_divergence_percentiles"].items())
        yield "Delta p", figure("delta_p", ".3%")
        yield "Delta p, RMS", figure("delta_p_rms", ".3%")
        yield "Same top token", figure("same_top", ".3%")
