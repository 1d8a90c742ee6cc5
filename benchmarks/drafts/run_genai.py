"""Runs OpenVINO GenAI on a GGUF file, with a draft model, prompt lookup or neither, in GenAI's own environment."""

import json
import sys
import time

import openvino_genai

model, draft, threads = sys.argv[1:]
properties = {"INFERENCE_NUM_THREADS": int(threads)}
drafting = {"num_assistant_tokens": 5} if draft else {}  # OpenVINO Model Server's defaults
if draft == "ngram":
    properties["prompt_lookup"] = True
    drafting["max_ngram_size"] = 3
elif draft:
    properties["draft_model"] = openvino_genai.draft_model(draft, "CPU", **properties)
pipeline = openvino_genai.LLMPipeline(model, "CPU", **properties)
print("{}", flush=True)

for job in map(json.loads, sys.stdin):
    started = time.perf_counter()
    prompts = [job["messages"][0]["content"]]
    results = pipeline.generate(prompts, max_new_tokens=job["max_tokens"], do_sample=False, **drafting)
    seconds = time.perf_counter() - started - results.perf_metrics.get_ttft().mean / 1000
    tokens = pipeline.get_tokenizer().encode(results.texts[0], add_special_tokens=False).input_ids.shape[1]
    print(json.dumps({"text": results.texts[0], "rate": (tokens - 1) / seconds}), flush=True)
