"""`bench`: how fast a model runs on this machine."""

import dataclasses
import itertools
import random
import statistics
import time
from typing import Annotated, Any

from typer import BadParameter, Option

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Json, LoadingFlags, with_groups
from runtime_core.errors import format_bytes


def _sweep(help: str, metavar: str = "N,...") -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Sweeps (every combination runs, in one load)")


@with_groups
def bench(
    loading: LoadingFlags,
    prompt_tokens: Annotated[str | None, _sweep("By default 512, or what fits the context.")] = None,
    batch_sizes: Annotated[str, _sweep("Sequences that run together; the rates are their total.")] = "1",
    ctx_sizes: Annotated[str | None, _sweep("By default, --ctx-size.")] = None,
    pools: Annotated[str | None, _sweep("From vmm, priority and buffer.", "NAME,...")] = None,
    new_tokens: Annotated[
        int | None, Option("--new-tokens", "-n", min=2, help="By default 128, or what fits the context.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Runs to take the median of.")] = 3,
    as_json: Json = False,
) -> None:
    """Measure prefill and decode rates, with cache and pool counters.

    runtime-core bench model.gguf --prompt-tokens 16,512 --batch-sizes 1,8
    """
    lengths = _numbers("--prompt-tokens", prompt_tokens)
    batches = _numbers("--batch-sizes", batch_sizes)
    contexts = _numbers("--ctx-sizes", ctx_sizes)
    pool_names: list[Any] = [name.strip() for name in pools.split(",")] if pools else [None]
    started = time.perf_counter()
    with dataclasses.replace(loading, prefix_cache_tokens=0).load() as llm:  # every token is to be computed
        header = {"model": loading.model, "device": llm.device, "threads": llm.threads}
        header["load_seconds"] = time.perf_counter() - started
        # Every case is checked before any is measured, so that a wrong one fails at once.
        cases = [_plan(llm, new_tokens, *case) for case in itertools.product(pool_names, contexts, batches, lengths)]
        llm.warm_up()
        results = [_measure(llm, case, repeats) for case in cases]
        stats = llm.stats()
    if as_json:
        return terminal.write_json({**header, "results": results, **stats})
    terminal.write(f"{llm.device}, {llm.threads} threads, loaded in {header['load_seconds']:.2f} s\n")
    titles = ("POOL", "CONTEXT", "BATCH", "PROMPT", "NEW", "PREFILL/S", "DECODE/S", "COMPILES", "HITS", "POOL PEAK")
    terminal.write_table([titles, *map(_row, results)])


def _numbers(option: str, text: str | None) -> list[Any]:
    """Parse the numbers of a sweep. One that was not given has the single value None, for the default."""
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 12 and int(word) for word in words):
        raise BadParameter(f"it takes positive numbers with commas between, not {text!r:.60}", param_hint=option)
    return list(map(int, words)) or [None]


def _plan(
    llm: "runtime_core.LLM", new: int | None, pool: str | None, context: int | None, batch: int, prompt: int | None
) -> dict[str, Any]:
    """Fill in the defaults of one case, and check that it can run."""
    llm.reset(ctx_size=context, pool=pool)
    new = new or max(2, min(128, llm.ctx_size // 4))
    prompt = prompt or max(1, min(512, llm.ctx_size - new))
    if prompt + new > llm.ctx_size:
        raise runtime_core.OptionError(
            f"{prompt} + {new} tokens do not fit the context of {llm.ctx_size}",
            remedy="ask for fewer, or a larger context",
        )
    return {"pool": pool, "ctx_size": llm.ctx_size, "batch_size": batch, "prompt_tokens": prompt, "new_tokens": new}


def _measure(llm: "runtime_core.LLM", case: dict[str, Any], repeats: int) -> dict[str, Any]:
    draw = random.Random(0)
    batch = case["batch_size"]

    def run(new_tokens: int) -> dict[str, float]:
        """Time one batch. Prefill ends at the last request's first token, and decode sums the requests' own rates."""
        prompts = [draw.choices(range(llm.vocab_size), k=case["prompt_tokens"]) for _ in range(batch)]
        started = time.perf_counter()
        results = llm.generate_batch(
            prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True, lora=list(llm.adapters)
        )
        prefill_seconds = time.perf_counter() - started - results[-1].timings["predicted_ms"] / 1000
        return {
            "prefill_per_second": batch * case["prompt_tokens"] / prefill_seconds,
            "decode_per_second": sum(result.timings["predicted_per_second"] for result in results),
        }

    llm.reset(ctx_size=case["ctx_size"], pool=case["pool"])
    before = llm.stats()["graph_cache"]
    run(2)  # warm-up
    runs = [run(case["new_tokens"]) for _ in range(repeats)]
    stats = llm.stats()
    counted = {name: stats["graph_cache"][name] - before[name] for name in ("hits", "misses", "compiles", "evictions")}
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return {**case, **medians, "runs": runs, **counted, "pool_peak_bytes": stats["pool"]["peak_bytes"]}


def _row(result: dict[str, Any]) -> list[object]:
    def rate(name: str) -> str:
        rates = [run[name] for run in result["runs"]]
        return f"{result[name]:.1f} ({min(rates):.1f} to {max(rates):.1f})"

    return [
        result["pool"] or "default",
        *(result[name] for name in ("ctx_size", "batch_size", "prompt_tokens", "new_tokens")),
        *map(rate, ("prefill_per_second", "decode_per_second")),
        *(result["compiles"], result["hits"], format_bytes(result["pool_peak_bytes"])),
    ]
