"""What every runtime is asked to do, in a fresh process. It also runs in the peers' environments."""

import json
import random
import statistics
import sys
import time
from pathlib import Path

SHORT_PROMPT = 16


def main(runtime_class, **own_tasks):
    """Run the job that the command line gives as JSON, and print its figures as JSON.

    The runtime needs `first_token(text)`, and `generate(prompts, count)`, which returns the seconds to the first token.
    """
    job = json.loads(sys.argv[1])
    if job["task"] == "logits":
        import numpy as np

        return np.save(job["output"], runtime_class(job, context=1024).logits(job["tokens"]))
    tasks = {"short": _short, "long": _long, "restart": _restart, "texts": _texts, "turns": _turns, **own_tasks}
    figures = tasks[job["task"]](runtime_class, job)
    print("\n" + json.dumps(figures))


def _short(runtime_class, job):
    runtime = runtime_class(job, context=1024)
    runtime.first_token("The capital of France is")
    figures = {"first_token_seconds": time.monotonic() - job["spawned"], "start_megabytes": _peak_megabytes()}
    _measure(runtime, SHORT_PROMPT, 31)
    figures["first_answer_seconds"] = time.monotonic() - job["spawned"]
    _warm_up(runtime, sequences=8)
    figures |= _decode(runtime, SHORT_PROMPT, 128)
    figures |= _decode(runtime, 512, 32)
    figures["batch"] = _measure(runtime, SHORT_PROMPT, 32, sequences=8)[1]
    figures["peak_megabytes"] = _peak_megabytes()
    return figures | (runtime.step_seconds((1, 4, 8)) if hasattr(runtime, "step_seconds") else {})


def _restart(runtime_class, job):
    runtime_class(job, context=1024).first_token("The capital of France is")
    return {"restart_seconds": time.monotonic() - job["spawned"], "restart_megabytes": _peak_megabytes()}


def _texts(runtime_class, job):
    runtime = runtime_class(job, context=1024)
    return [runtime.text(prompt, 48) for prompt in job["prompts"]]


def _turns(runtime_class, job):
    """Answer each line of input with the rates of one request. With a `depth`, every request has the same prompt."""
    length, steps = job.get("depth") or job["prompt"], job["steps"]
    runtime = runtime_class(job, context=max(1024, length + 2 * steps))
    _warm_up(runtime, sequences=1)
    _measure(runtime, length, 1, seed=1)
    print("{}", flush=True)
    for _ in sys.stdin:
        prefill, decode = _measure(runtime, length, steps, seed=1 if job.get("depth") else None)
        kv_bytes = runtime.kv_bytes(length) if hasattr(runtime, "kv_bytes") else 0
        print(json.dumps({"prefill": prefill, "decode": decode, "kv_bytes": kv_bytes}), flush=True)


def _peak_megabytes():
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(peak.split()[1]) * 1024 / 1e6


def _long(runtime_class, job):
    runtime = runtime_class(job, context=-(-(job["depth"] + 64) // 256) * 256)
    _warm_up(runtime, sequences=1)
    figures = _decode(runtime, job["depth"], 32)
    return figures | ({"kv_bytes": runtime.kv_bytes(job["depth"])} if hasattr(runtime, "kv_bytes") else {})


def _warm_up(runtime, sequences):
    if hasattr(runtime, "warm_up"):
        runtime.warm_up()
    _measure(runtime, SHORT_PROMPT, 2, sequences)


def _decode(runtime, prompt_length, steps):
    prefill, decode = _measure(runtime, prompt_length, steps)
    figures = {f"prefill_{prompt_length}": prefill, f"decode_after_{prompt_length}": decode}
    if hasattr(runtime, "python_ms"):
        figures[f"python_ms_after_{prompt_length}"] = statistics.mean(runtime.python_ms(steps))
        figures[f"python_median_ms_after_{prompt_length}"] = statistics.median(runtime.python_ms(steps))
    return figures


_random = random.Random(0)  # the same prompts for every runtime, and no two alike, so no prefix cache helps


def _measure(runtime, prompt_length, steps, sequences=1, seed=None):
    """Return the prefill and decode rates. Prefill yields the first token, so `steps + 1` tokens are generated."""
    source = _random if seed is None else random.Random(seed)
    prompts = [source.choices(range(100, 40_000), k=prompt_length) for _ in range(sequences)]
    started = time.perf_counter()
    to_first = runtime.generate(prompts, steps + 1)
    after_first = time.perf_counter() - started - to_first
    return sequences * prompt_length / to_first, sequences * steps / after_first
