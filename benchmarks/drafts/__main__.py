"""Measures decode with drafts over plain decode, ours and the peers', and writes the figures into the docs."""

import argparse
import contextlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.drafts.inputs import PROMPTS, useless
from benchmarks.prepare import DEFAULT_WORK, exported_model, llama_server, model_file, peer_python
from benchmarks.processes import OUR_SERVER, piped, server
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads

TOKENS = 72
OURS = "runtime-core"
PLAIN = "None"
PEERS_DRAFTS = {"Prose": "135M", "Code": "135M", "Editing": "`ngram`"}  # the peers are too slow to try every pair


@contextlib.contextmanager
def contender(runtime: str, draft: str, work: Path) -> Iterator[Callable[[dict], dict]]:
    """Start a runtime with a draft, and yield a function that sends it a chat request and returns text and rate."""
    target, small = (model_file(work, f"{size}-Q8_0") for size in ("1.7B", "135M"))
    if runtime == "GenAI":  # GenAI takes no GGUF file as a draft, so it gets an export
        source = {PLAIN: "", "`ngram`": "ngram", "135M": exported_model(work, "int8")}[draft]
        script = Path(__file__).with_name("run_genai.py")
        with piped(peer_python(work, runtime), script, target, source, default_threads()) as ask:
            yield ask
        return
    if runtime == OURS:
        source = {PLAIN: None, "`ngram`": "ngram", "135M": small, "Useless": useless(small)}[draft]
        command = [*OUR_SERVER, target, *(["--draft", source] if source else [])]
    else:
        kind = {PLAIN: ["none"], "`ngram`": ["ngram-simple"], "135M": ["draft-simple", "--model-draft", small]}[draft]
        command = [llama_server(work), "--model", target, "--parallel", 1, "--spec-type", *kind]

    def ask(job: dict) -> dict:
        reply = running.ask("/v1/chat/completions", job | {"temperature": 0})
        timings = reply["timings"]
        text = reply["choices"][0]["message"]["content"]
        return timings | {"text": text, "rate": 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]}

    with server(*command, "--ctx-size", 1024) as running:
        yield ask


def measure(runtime: str, number: int, work: Path, runs: dict) -> None:
    """Run one round, and add each pair of a drafted and a plain answer to `runs`. Their order alternates."""
    drafts = ["135M", "`ngram`", *(["Useless"] if runtime == OURS else [])]
    with contextlib.ExitStack() as stack:
        asks = {draft: stack.enter_context(contender(runtime, draft, work)) for draft in (PLAIN, *drafts)}
        for ask in asks.values():  # a warm-up that is too short to affect a draft's acceptance estimate
            ask({"messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": 2})
        for kind, prompts in PROMPTS.items():
            for index, prompt in enumerate(prompts if runtime == OURS else prompts[:1]):
                own = drafts if runtime == OURS else [PEERS_DRAFTS[kind]]
                job = {"messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS}
                order = [*own[:-1], PLAIN, own[-1]]
                if (number + index) % 2 == 0:
                    order.reverse()
                answers = {draft: asks[draft](job) for draft in order}
                for draft in own:
                    if runtime == OURS and answers[draft]["text"] != answers[PLAIN]["text"]:
                        sys.exit(f"with the draft {draft}, an answer differs from plain decoding's")
                    runs[runtime, draft, kind].append((answers[draft], answers[PLAIN]))


def row(pairs: list[tuple[dict, dict]]) -> list[object]:
    drafted, plain = ([answer["rate"] for answer in side] for side in zip(*pairs, strict=True))
    guesses, right = (sum(answer.get(key, 0) for answer, _ in pairs) for key in ("draft_n", "draft_n_accepted"))
    accepted = f"{right / len(pairs):.0f} of {guesses / len(pairs):.0f}" if guesses else ""
    return [*(f"{statistics.median(rates):.1f}" for rates in (plain, drafted)), Ratio.of(drafted, plain), accepted]


parser = argparse.ArgumentParser(prog="python -m benchmarks.drafts", description=__doc__)
parser.add_argument("--work", type=Path, default=DEFAULT_WORK, help="where models and peers are kept")
parser.add_argument("--rounds", type=int, default=7, choices=range(2, 100), metavar="N")
parser.add_argument("--peer-rounds", type=int, default=3, choices=range(100), metavar="N")
arguments = parser.parse_args()
arguments.work.mkdir(parents=True, exist_ok=True)

runs: dict[tuple[str, str, str], list] = defaultdict(list)
for number in range(arguments.rounds):
    for runtime in (OURS, "llama.cpp", "GenAI") if number < arguments.peer_rounds else (OURS,):
        print(f"{runtime}: round {number + 1}", file=sys.stderr)
        measure(runtime, number, arguments.work, runs)
runs[OURS, "Useless", "All"] = [pair for kind in PROMPTS for pair in runs[OURS, "Useless", kind]]
keys = sorted(runs, key=lambda key: (key[0] != OURS, key[0], key[1].strip("`").lower()))
rows = [[*key, *row(runs[key])] for key in keys]
header = ["Runtime", "Draft", "Prompts", "Plain, tokens a second", "With the draft", "Over plain", "Accepted"]
publish("drafts.md", "drafts", table(header, rows))
