"""The loads that the server benchmark's clients send. Times are taken by the client, from a streamed answer."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.processes import Server

_RECORD = {"name": {"type": "string"}, "country": {"type": "string"}, "population": {"type": "integer"}}
_CITIES = {"type": "array", "minItems": 50, "items": {"type": "object", "properties": _RECORD, "required": [*_RECORD]}}


def job(seed: object, prompt: int, answer: int) -> dict:
    """A /completion request whose prompt is random tokens, so that no prefix cache helps."""
    tokens = random.Random(str(seed)).choices(range(100, 40_000), k=prompt)
    return {"prompt": tokens, "n_predict": answer, "temperature": 0, "ignore_eos": True}


def stream(server: Server, body: dict) -> dict:
    """Send a streamed request and time it. Events are parsed only afterwards, to leave the cores to the server."""
    started = time.perf_counter()
    with server.request("/completion", body | {"stream": True}) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: ")]
    if response.status != 200:
        return {"status": response.status, "seconds": time.perf_counter() - started}
    events = [json.loads(line[6:]) for _, line in lines]
    tokens = events[-1]["tokens_predicted"]
    first = lines[0][0]
    last = lines[-1][0]
    figures = {"status": 200, "tokens": tokens, "first": first - started, "rate": (tokens - 1) / (last - first)}
    return figures | {"text": "".join(event["content"] for event in events)}


def together(server: Server, bodies: list[dict]) -> tuple[list[dict], float]:
    with ThreadPoolExecutor(len(bodies)) as clients:
        started = time.perf_counter()
        return list(clients.map(lambda body: stream(server, body), bodies)), time.perf_counter() - started


def eight_clients(server: Server, seed: int) -> tuple[float, float]:
    """Return eight clients' new tokens a second, prefill time included, and their 95th-percentile first-token time."""
    answers, seconds = together(server, [job((seed, client), 128, 128) for client in range(8)])
    *_, second_last, last = sorted(answer["first"] for answer in answers)
    return sum(answer["tokens"] for answer in answers) / seconds, second_last + 0.65 * (last - second_last)


def cities(server: Server, *, with_schema: bool) -> float:
    """Return tokens a second over a whole request, so that compiling the schema counts. Its prompt fits one block."""
    body = {"prompt": "Large cities, in JSON:\n", "n_predict": 64, "temperature": 0}
    started = time.perf_counter()
    tokens = stream(server, body | ({"json_schema": _CITIES} if with_schema else {"ignore_eos": True}))["tokens"]
    return tokens / (time.perf_counter() - started)
