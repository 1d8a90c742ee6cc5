"""`bench`: how fast a model runs on this machine."""

import random
import statistics
import time
from typing import Annotated

from typer import Option

import runtime_core
from runtime_core.cli import terminal
from runtime_core.cli.options import Json, Loading, with_groups


@with_groups
def bench(
    loading: Loading,
    prompt_tokens: Annotated[int | None, Option(min=1, help="By default 512, or what fits the context.")] = None,
    new_tokens: Annotated[
        int | None, Option("--new-tokens", "-n", min=2, help="By default 128, or what fits the context.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Runs to take the median of.")] = 3,
    as_json: Json = False,
) -> None:
    """Measure prefill and decode rates, with cache and pool counters."""
    started = time.perf_counter()
    with loading.load() as llm:
        load_seconds = time.perf_counter() - started
        new_tokens = new_tokens or max(2, min(128, llm.ctx_size // 4))
        prompt_tokens = prompt_tokens or max(1, min(512, llm.ctx_size - new_tokens))
        if prompt_tokens + new_tokens > llm.ctx_size:
            raise runtime_core.OptionError(
                f"{prompt_tokens} + {new_tokens} tokens do not fit the context of {llm.ctx_size}; raise --ctx-size"
            )
        draw = random.Random(0)
        prompts = [draw.choices(range(llm.vocab_size), k=prompt_tokens) for _ in range(repeats + 1)]
        llm.generate(prompts.pop(), max_tokens=2, temperature=0, ignore_eos=True)  # warm-up
        runs = [llm.generate(ids, max_tokens=new_tokens, temperature=0, ignore_eos=True).timings for ids in prompts]
        stats = llm.stats()

    prefill, decode = ([run[name] for run in runs] for name in ("prompt_per_second", "predicted_per_second"))
    if as_json:
        return terminal.write_json(
            {
                "model": loading.model,
                "device": llm.device,
                "threads": llm.threads,
                "load_seconds": load_seconds,
                "prompt_tokens": prompt_tokens,
                "new_tokens": new_tokens,
                "prefill_per_second": statistics.median(prefill),
                "decode_per_second": statistics.median(decode),
                "runs": runs,
                **stats,
            }
        )
    counters = {name: ", ".join(f"{k} {v:,}" for k, v in stats[name].items()) for name in ("graph_cache", "pool", "kv")}
    terminal.write_table(
        [
            ("device", f"{llm.device}, {llm.threads} threads"),
            ("load", f"{load_seconds:.2f} s"),
            (f"prefill {prompt_tokens}", _rate(prefill)),
            (f"decode {new_tokens}", _rate(decode)),
            *counters.items(),
        ]
    )


def _rate(rates: list[float]) -> str:
    return f"{statistics.median(rates):.1f} tokens/s (from {min(rates):.1f} to {max(rates):.1f})"
