"""An agent's session on each route: a long system prompt, many tools, and turns that each add a tool's result."""

import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Server

WORDS = (Path(__file__).parents[2] / "tests/support/passage.txt").read_text("utf-8").split()
PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "The file."},
        "line": {"type": "integer", "minimum": 1},
        "mode": {"enum": ["read", "write"]},
    },
    "required": ["path"],
}
FUNCTIONS = [{"name": f"tool_{n}", "description": f"Does job {n}.", "parameters": PARAMETERS} for n in range(30)]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def prose(words: int, seed: object) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=words))


@dataclass
class Turn:
    prompt_tokens: int
    cached_tokens: int
    seconds: float  # to the first token, which is the only one


def turns(server: Server, route: str, system: str, count: int) -> Iterator[Turn]:
    """Each turn adds a call, its result and a remark of the user's to the same conversation."""
    history = [{"role": "user", "content": f"Let us work through {route}."}]
    for number in range(count):
        started = time.perf_counter()
        usage = server.ask(route, _request(route, system, history))["usage"]
        seconds = time.perf_counter() - started
        if route == "/v1/messages":
            cached = usage["cache_read_input_tokens"]
            yield Turn(usage["input_tokens"] + cached, cached, seconds)
        else:
            name = "input_tokens" if route == "/v1/responses" else "prompt_tokens"
            yield Turn(usage[name], usage[f"{name}_details"]["cached_tokens"], seconds)
        history += _call_and_result(route, f"call{number}", {"path": f"{number}.txt"}, prose(50, (route, number)))


def _request(route: str, system: str, history: list[dict]) -> dict:
    if route == "/v1/responses":
        tools = [{"type": "function", **function} for function in FUNCTIONS]
        return {"instructions": system, "input": history, "tools": tools, "max_output_tokens": 1}
    if route == "/v1/messages":
        tools = [function | {"input_schema": PARAMETERS} for function in FUNCTIONS]
        return {"system": system, "messages": history, "tools": tools, "max_tokens": 1}
    return {"messages": [{"role": "system", "content": system}, *history], "tools": CHAT_TOOLS, "max_tokens": 1}


def _call_and_result(route: str, call_id: str, arguments: dict, result: str) -> list[dict]:
    function = {"name": "tool_7", "arguments": json.dumps(arguments)}
    if route == "/v1/responses":
        output = {"type": "function_call_output", "call_id": call_id, "output": result}
        return [{"type": "function_call", "call_id": call_id, **function}, output]
    if route == "/v1/messages":
        call = {"type": "tool_use", "id": call_id, "name": "tool_7", "input": arguments}
        output = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [output]}]
    output = {"role": "tool", "tool_call_id": call_id, "content": result}
    return [{"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]}, output]
