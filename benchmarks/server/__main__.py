"""Measures our server beside our library and llama-server, and writes the figures into the docs."""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.prepare import DEFAULT_WORK, llama_server, model_file
from benchmarks.processes import OUR_SERVER, piped, server
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from benchmarks.server import loads
from runtime_core import LLM

LIBRARY = "One client, tokens a second; beside our library"
ALONE = "The same, beside llama-server"
TOTAL = "Eight clients, tokens a second; beside llama-server"
FIRST = "Their 95th-percentile seconds to the first token"
SCHEMA = "With a JSON schema, tokens a second; beside free text"


def measure(model: Path, number: int, repeats: int, pairs: dict[str, list]) -> None:
    """Run one round in fresh processes, and add each load's (ours, theirs) to `pairs`. Their order alternates."""

    def pair(turn: int, ours, theirs) -> tuple:
        if (number + turn) % 2:
            return ours(), theirs()
        their_result = theirs()
        return ours(), their_result

    theirs = [llama_server(arguments.work), "--model", model, "--parallel", 8, "--ctx-size", 8 * 1024]
    with (
        server(*OUR_SERVER, model, "--ctx-size", 1024) as ours,
        server(*theirs) as peer,
        piped(sys.executable, Path(__file__).with_name("run_library.py"), model) as library,
    ):
        warm_up = loads.job("warm-up", 16, 4)
        one = loads.job(number, 512, 256)
        loads.stream(ours, warm_up)
        loads.stream(peer, warm_up)
        library(warm_up)
        loads.cities(ours, with_schema=True)  # the first schema also indexes the vocabulary

        def our_rate() -> float:
            return loads.stream(ours, one)["rate"]

        for turn in range(repeats):  # a few per cent are at stake, so these get more samples
            if turn == repeats - 1 and number % 2:
                peers_rate = loads.stream(peer, one)["rate"]
            pairs[LIBRARY].append(pair(turn, our_rate, lambda: library(one)["predicted_per_second"]))
        pairs[ALONE].append((pairs[LIBRARY][-1][0], peers_rate if number % 2 else loads.stream(peer, one)["rate"]))
        totals, firsts = zip(*pair(0, *(lambda s=s: loads.eight_clients(s, number) for s in (ours, peer))), strict=True)
        pairs[TOTAL].append(totals)
        pairs[FIRST].append(firsts)
        for turn in range(2 * repeats):
            pairs[SCHEMA].append(pair(turn, *(lambda w=w: loads.cities(ours, with_schema=w) for w in (True, False))))


def crowd(model: Path, *flags: object) -> str:
    """Send 200 requests at once, and summarise the outcome. An answer is right if the library gives the same text."""
    bodies = [loads.job(("crowd", client), 8, 8) for client in range(200)]
    with server(*OUR_SERVER, model, "--ctx-size", 1024, *flags) as ours:
        answers, seconds = loads.together(ours, bodies)
    served = [(body["prompt"], answer) for body, answer in zip(bodies, answers, strict=True) if "text" in answer]
    with LLM(model, device="cpu", ctx_size=1024) as llm:
        expected = llm.generate_batch([prompt for prompt, _ in served], max_tokens=8, temperature=0, ignore_eos=True)
    right = sum(result.text == answer["text"] for result, (_, answer) in zip(expected, served, strict=True))
    refusals = [answer["seconds"] for answer in answers if answer["status"] == 429]
    if right + len(refusals) < len(bodies):
        sys.exit(f"of 200 clients, only {right} got a right answer and {len(refusals)} a refusal")
    return f"{right} right in {seconds:.0f} s" + (
        f", {len(refusals)} refused within {max(refusals):.1f} s" if refusals else ""
    )


parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models and peers are kept")
parser.add_argument("--models", nargs="+", default=["360M-Q8_0", "1.7B-Q8_0"])
parser.add_argument("--rounds", type=int, default=5, choices=range(2, 100), metavar="N")
arguments = parser.parse_args()
arguments.work.mkdir(parents=True, exist_ok=True)

rows = []
crowds = []
for name in arguments.models:
    file = model_file(arguments.work, name)
    pairs = defaultdict(list)
    for number in range(arguments.rounds):
        measure(file, number, 3 if file.stat().st_size < 2**30 else 1, pairs)
        print(f"{name}: round {number + 1}: {dict(pairs)}", file=sys.stderr)
    for load, measured in pairs.items():
        sides = list(zip(*measured, strict=True))
        rows.append([name, load, *(f"{statistics.median(side):.1f}" for side in sides), Ratio.of(*sides)])
    crowds.append([name, crowd(file), crowd(file, "--max-queue", 0)])
figures = table(["File", "Load", "Ours", "Beside it", "Ratio"], rows)
publish("server.md", "server", f"{figures}\n\n{table(['File', '200 clients', 'With `--max-queue 0`'], crowds)}")
