"""Requests that are costly to read, and how long another client waits while the server reads one."""

import json
import threading
import time

from benchmarks.processes import Server

_PATTERNS = {"type": "string", "allOf": [{"pattern": f"a{number}"} for number in range(100)]}
_PROPERTIES = {f"p{number}": {"type": "null"} for number in range(5000)}
_ONE = {"prompt": "a", "max_tokens": 1}
COSTLY = {
    "`/tokenize` on a million digits": ("/tokenize", {"content": "7" * 10**6}),
    "500,000 bad `logit_bias` entries": ("/completion", _ONE | {"logit_bias": {f"{n}": "x" for n in range(500_000)}}),
    "299,000, just under the limit": ("/completion", _ONE | {"logit_bias": {f"{n}": "x" for n in range(299_000)}}),
    "A string with 100 patterns": ("/completion", _ONE | {"json_schema": _PATTERNS}),
    "5,000 required properties, with `n` 64": (
        "/completion",
        _ONE | {"n": 64, "json_schema": {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}},
    ),
}


def beside(server: Server, path: str, body: dict) -> tuple[int, float, float]:
    """Return the request's status and seconds, and the longest that a client of `/health` waited meanwhile."""
    payload, outcome, longest = json.dumps(body), [], 0.0

    def ask() -> None:
        started = time.perf_counter()
        with server.request(path, payload) as response:
            response.read()
            outcome.extend([response.status, time.perf_counter() - started])

    asker = threading.Thread(target=ask)
    asker.start()
    while asker.is_alive():
        started = time.perf_counter()
        server.is_healthy()
        longest = max(longest, time.perf_counter() - started)
        time.sleep(0.005)
    return *outcome, longest
