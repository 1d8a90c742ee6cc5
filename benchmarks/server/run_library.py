"""Answers /completion requests from standard input with our library alone, as the baseline for the server."""

import json
import sys

from runtime_core import LLM

with LLM(sys.argv[1], device="cpu", ctx_size=1024) as llm:
    print("{}", flush=True)
    for job in map(json.loads, sys.stdin):
        result = llm.generate(job["prompt"], max_tokens=job["n_predict"], temperature=0, ignore_eos=True)
        print(json.dumps(result.timings), flush=True)
