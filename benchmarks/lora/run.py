"""Loads a model in one library, and then runs one request for each line of JSON."""

import contextlib
import io
import json
import random
import sys
import time

library, threads, model, adapter, used = sys.argv[1:]
PROMPT, NEW = 32, 8


def ours():
    from runtime_core import LLM

    llm = LLM(model, device=library, threads=int(threads), ctx_size=512, lora={"a": adapter} if adapter else None)
    llm.warm_up()

    def run(prompt):
        result = llm.generate(prompt, max_tokens=NEW, temperature=0, ignore_eos=True, lora="a" if used else None)
        return {"prefill": result.timings["prompt_per_second"], "decode": result.timings["predicted_per_second"]}

    return run


def llama_cpp():
    from llama_cpp import Llama

    cores = {"n_threads": int(threads), "n_threads_batch": int(threads)}
    with contextlib.redirect_stderr(io.StringIO()):  # it reports each tensor of an adapter
        llm = Llama(model, n_ctx=512, lora_path=adapter or None, flash_attn=True, verbose=False, **cores)

    def run(prompt):
        llm.reset()
        started = time.perf_counter()
        llm.eval(prompt)
        prefilled = time.perf_counter()
        for token in prompt[:NEW]:
            llm.eval([token])
        return {"prefill": PROMPT / (prefilled - started), "decode": NEW / (time.perf_counter() - prefilled)}

    return run


run = llama_cpp() if library == "llama.cpp" else ours()
print(json.dumps(run(list(range(100, 100 + PROMPT)))), flush=True)
for line in sys.stdin:
    print(json.dumps(run(random.Random(json.loads(line)["seed"]).choices(range(100, 40_000), k=PROMPT))), flush=True)
