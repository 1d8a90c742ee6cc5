"""Runs each contender in fresh processes, in alternation, and reports ratios with their intervals."""

import multiprocessing
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.cuda.contenders import CONTENDERS, OURS, peak_bandwidth, reference
from benchmarks.publish import table
from benchmarks.ratios import Ratio
from runtime_core import Error

# Each case is (prompt tokens, decode steps, sequences).
CASES = {"Decode": (16, 128, 1), "Decode after 4,096": (4096, 64, 1), "Eight sequences": (16, 64, 8)}
PREFILL = 512


def compare(model: str, rounds: int) -> str:
    try:
        gpu, bandwidth = in_fresh_process(peak_bandwidth)
    except Error as error:
        sys.exit(str(error))
    from tests.support.reference import mean_kl

    tokens, expected, nbytes, vocab_size = in_fresh_process(reference, model)
    names = list(CONTENDERS)
    runs = {name: [] for name in CONTENDERS}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr)
            runs[name].append(in_fresh_process(_rates, name, model, vocab_size))

    rows = []
    for figure in runs[OURS][0]:
        series = [[run[figure] for run in runs[name]] for name in names]
        medians = [f"{statistics.median(values):,.1f}" for values in series]
        rows.append([f"{figure}, tokens/s", *medians, *(Ratio.of(series[0], other) for other in series[1:])])
    shares = [statistics.median(run["Decode"] for run in runs[name]) * nbytes / bandwidth for name in names]
    rows.append(["Decode's share of the bandwidth", *(f"{share:.0%}" for share in shares), "", ""])
    divergences = [mean_kl(expected, in_fresh_process(_logits, name, model, tokens)) for name in names]
    rows.append(["KL divergence from float32", *(f"{value:.6f}" for value in divergences), "", ""])
    setting = (
        f"{gpu}, {bandwidth / 1e9:,.0f} GB/s at peak. {model} reads {nbytes / 1e9:.2f} GB a step. {rounds} rounds."
    )
    return f"{setting}\n\n{table(['', *names, *(f'Over {name}' for name in names[1:])], rows)}"


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _rates(name: str, model: str, vocab_size: int) -> dict[str, float]:
    draw = random.Random(0)
    with CONTENDERS[name](model, max(prompt + steps + 1 for prompt, steps, _ in CASES.values())) as contender:

        def seconds(prompt: int, steps: int, sequences: int) -> tuple[float, float]:
            """Run a case twice, and return the second run's seconds up to the first token and after it."""
            for _ in range(2):
                prompts = [draw.choices(range(vocab_size), k=prompt) for _ in range(sequences)]
                started = time.perf_counter()
                to_first = contender.generate(prompts, steps + 1)
            return to_first, time.perf_counter() - started - to_first

        rates = {}
        for figure, (prompt, steps, sequences) in CASES.items():
            _, decode_seconds = seconds(prompt, steps, sequences)
            rates[figure] = steps * sequences / decode_seconds
        prefill_seconds, _ = seconds(PREFILL, 0, 1)
        return rates | {f"Prefill of {PREFILL}": PREFILL / prefill_seconds}


def _logits(name: str, model: str, tokens: list[int]):
    with CONTENDERS[name](model, len(tokens) + 1) as contender:
        return contender.logits(tokens)
