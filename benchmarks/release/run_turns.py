"""Loads a model, and then runs one request for each line of JSON. It uses only the first release's API."""

import json
import random
import sys

from runtime_core import LLM

model, device = sys.argv[1:]
with LLM(model, device=device, quantize="q8_0", ctx_size=1024) as llm:

    def turn(seed):
        prompt = random.Random(seed).choices(range(100, 40_000), k=256)
        timings = llm.generate(prompt, max_tokens=48, temperature=0, ignore_eos=True).timings
        return json.dumps({"prefill": timings["prompt_per_second"], "decode": timings["predicted_per_second"]})

    print(turn("warm-up"), flush=True)
    for line in sys.stdin:
        print(turn(json.loads(line)["seed"]), flush=True)
