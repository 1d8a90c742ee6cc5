"""Measures what an agent's session and its tools cost, and writes the figures into the docs."""

import argparse
import statistics
import time
from itertools import pairwise

from benchmarks.agents import neighbours, session
from benchmarks.processes import OUR_SERVER, Server, server
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads, host_device

ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


def system_prompt(ours: Server, tokens: int) -> str:
    text = session.prose(tokens, "system")
    return ours.ask("/detokenize", {"tokens": ours.ask("/tokenize", {"content": text})["tokens"][:tokens]})["content"]


def sessions(ours: Server, system: str) -> str:
    rows = []
    for route in ROUTES:
        turns = list(session.turns(ours, route, system, 20))
        again = max(before.prompt_tokens - turn.cached_tokens for before, turn in pairwise(turns))
        new = statistics.median(turn.prompt_tokens - before.prompt_tokens for before, turn in pairwise(turns))
        seconds = [f"{turns[number].seconds:.2f}" for number in (0, 1, 19)]
        rows.append([f"`{route}`", turns[-1].prompt_tokens, f"{new:.0f}", again, *seconds])
    header = [
        "Route",
        "Last prompt",
        "New tokens a turn",
        "Most computed again",
        "Seconds, turn 1",
        "Turn 2",
        "Turn 20",
    ]
    return table(header, rows)


def cost_of_tools(ours: Server, system: str, choice: str, pairs: int) -> list[object]:
    """Chats with tools, in turn with completions of the very same prompt, which have no template and no grammar."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Tell me a long story."}]
    chat = {"messages": messages, "tools": session.CHAT_TOOLS, "tool_choice": choice}
    prompt = ours.ask("/apply-template", chat)["prompt"]
    plain = {"prompt": ours.ask("/tokenize", {"content": prompt})["tokens"], "ignore_eos": True}
    bodies = {ROUTES[0]: chat | {"min_tokens": 48}, "/v1/completions": plain}
    rates, firsts = ({route: [] for route in bodies} for _ in range(2))
    length = ours.ask(ROUTES[0], bodies[ROUTES[0]] | {"max_tokens": 48})["usage"]["completion_tokens"]
    for number in range(pairs):
        for route in sorted(bodies, reverse=bool(number % 2)):
            rates[route].append(
                ours.ask(route, bodies[route] | {"max_tokens": length})["timings"]["predicted_per_second"]
            )
            started = time.perf_counter()
            timings = ours.ask(route, bodies[route] | {"max_tokens": 1})["timings"]
            firsts[route].append(1000 * (time.perf_counter() - started) - timings["prompt_ms"])
    medians = [f"{statistics.median(each):.1f}" for each in (*rates.values(), *firsts.values())]
    return [len(plain["prompt"]), f"`{choice}`", *medians[:2], Ratio.of(*rates.values()), *medians[2:]]


parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--pairs", type=int, default=12)
arguments = parser.parse_args()
setting = f"{host_device(priority=0).name}, {default_threads()} threads; `{arguments.model}` in Q8_0."

with server(*OUR_SERVER, arguments.model, "--quantize", "Q8_0", "--ctx-size", 32768) as ours:
    system = system_prompt(ours, 10_000)
    figures = [setting, sessions(ours, system)]
    rows = [
        cost_of_tools(ours, text, choice, arguments.pairs)
        for text in (system, "Be brief.")
        for choice in ("auto", "required")
    ]
    header = ["Prompt", "`tool_choice`", "Tokens a second", "Without tools", "Ratio", "Set-up, ms", "Without tools"]
    publish("agents.md", "agents", "\n\n".join([*figures, table(header, rows)]))

    rows = []
    for name, (path, body) in neighbours.COSTLY.items():
        status, seconds, wait = neighbours.beside(ours, path, body)
        rows.append([name, status, f"{seconds:.1f}", f"{1000 * wait:.0f}"])
    publish("server.md", "neighbours", table(["Request", "Status", "Its seconds", "Others' longest wait, ms"], rows))
