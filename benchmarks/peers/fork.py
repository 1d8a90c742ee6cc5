"""Runs ik_llama.cpp, a fork of llama.cpp that is tuned for CPUs, through its own llama-bench."""

import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

from runtime_core.backend.host import default_threads

IK = "ik_llama.cpp"
_REPACKED = ("-rtr", "1")


def short_task(llama_bench: Path, model: Path) -> dict[str, list[float]]:
    """Its fastest settings differ between prefill and decode, so each figure has a value for each of several."""
    both = [_rates(llama_bench, model, "-p", "512", "-n", "128", *more) for more in (("-rtr", "0"), _REPACKED)]
    (without_flash_attention,) = _rates(llama_bench, model, "-p", "0", "-n", "128", *_REPACKED, "-fa", "0")
    prefills, decodes = zip(*both, strict=True)
    return {"prefill_512": list(prefills), "decode_after_16": [*decodes, without_flash_attention]}


def long_task(llama_bench: Path, model: Path, depth: int) -> dict[str, float]:
    """Only prefill, since llama-bench would compute the whole prompt again in order to decode after it."""
    return {f"prefill_{depth}": _rates(llama_bench, model, "-p", str(depth), "-n", "0", *_REPACKED)[0]}


def in_best_setting(rounds: list[Any]) -> list[float]:
    """A figure's values over the rounds. If it has several settings, these are the values of the best by median."""
    has_settings = rounds and isinstance(rounds[0], list)
    return list(max(zip(*rounds, strict=True), key=statistics.median)) if has_settings else rounds


def _rates(llama_bench: Path, model: Path, *settings: str) -> list[float]:
    command = [llama_bench, "-m", model, "-t", str(default_threads()), "-r", "1", "-o", "json", *settings]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [test["avg_ts"] for test in json.loads(output[output.index("[") :])]
