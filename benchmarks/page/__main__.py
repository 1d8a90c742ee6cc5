"""Measures the decode rate of an answer in the chat page, beside the same answer to a plain client."""

import argparse
import json
import statistics
import threading
import time
from pathlib import Path

from playwright.sync_api import Page, Request

from benchmarks.page.browser import ask, opened
from benchmarks.prepare import DEFAULT_WORK, model_file
from benchmarks.processes import OUR_SERVER, Server, server
from benchmarks.publish import publish, table
from benchmarks.ratios import Ratio
from runtime_core.backend.host import default_threads, host_device

QUESTION = "Write a Python function that checks whether a number is prime, then explain it in a short numbered list."
TOKENS = 160

Recorded = list[tuple[float, str, str | None]]  # each request's seconds from the start, its path and its body


def plain(running: Server) -> float:
    body = {"messages": [{"role": "user", "content": QUESTION}], "stream": True}
    with running.request("/v1/chat/completions", body) as response:
        *_, last = [line for line in response if line.startswith(b"data: {")]
    return json.loads(last[6:])["timings"]["predicted_per_second"]


def in_the_page(page: Page, recorded: Recorded) -> float:
    """Also records the page's other requests, for its figures and its Markdown."""

    def record(request: Request) -> None:
        if not request.url.endswith("/completions"):
            recorded.append((time.perf_counter() - began, "/" + request.url.split("/", 3)[3], request.post_data))

    page.click("#new")
    recorded.clear()
    began = time.perf_counter()
    page.on("request", record)
    rate = ask(page, QUESTION)
    page.remove_listener("request", record)
    return rate


def replayed(running: Server, recorded: Recorded) -> float:
    def replay() -> None:
        began = time.perf_counter()
        for seconds, path, body in recorded:
            time.sleep(max(0, began + seconds - time.perf_counter()))
            with running.request(path, body) as response:
                response.read()

    (thread := threading.Thread(target=replay)).start()
    rate = plain(running)
    thread.join()
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    recorded: Recorded = []
    command = [*OUR_SERVER, model_file(arguments.work, "360M-Q8_0"), "--max-tokens", TOKENS, "--ignore-eos"]
    with server(*command) as running, opened(running) as page:
        clients = {
            "A plain client": lambda: plain(running),
            "The page's requests without a browser, as from another machine": lambda: replayed(running, recorded),
            "The page, with Chromium drawing in software on the same cores": lambda: in_the_page(page, recorded),
        }
        in_the_page(page, recorded)  # which starts the parser's process
        rates: dict[str, list[float]] = {name: [] for name in clients}
        for number in range(arguments.rounds):
            for name in (list(clients) * 2)[number % len(clients) :][: len(clients)]:
                time.sleep(0.3)  # until the browser is at rest
                rates[name].append(clients[name]())
    first = rates["A plain client"]
    rows = [
        [name, f"{statistics.median(own):.1f}", "" if own is first else Ratio.of(own, first)]
        for name, own in rates.items()
    ]
    setting = f"{host_device(priority=0).name}, {default_threads()} threads, {arguments.rounds} rounds."
    publish("chat-page.md", "speed", f"{setting}\n\n{table(['Client', 'Tokens a second', 'Ratio'], rows)}")


main()
