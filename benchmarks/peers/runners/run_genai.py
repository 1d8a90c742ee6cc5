"""Runs the workload on OpenVINO GenAI, with its default settings."""

import numpy as np
import openvino
import openvino_genai
from workload import main


class GenAI:
    def __init__(self, job, context):
        self._pipeline = openvino_genai.LLMPipeline(
            job["model"], "CPU", INFERENCE_NUM_THREADS=job["threads"], **job.get("properties", {})
        )

    def first_token(self, text):
        self._pipeline.generate(text, max_new_tokens=1, do_sample=False, apply_chat_template=False)

    def text(self, prompt, count):
        return self._pipeline.generate(prompt, max_new_tokens=count, do_sample=False, apply_chat_template=False)

    def generate(self, prompts, count):
        tokens = np.array(prompts, np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(tokens), openvino.Tensor(np.ones_like(tokens)))
        results = self._pipeline.generate(inputs, max_new_tokens=count, do_sample=False, ignore_eos=True)
        assert all(len(answer) == count for answer in results.tokens)
        return results.perf_metrics.get_ttft().mean / 1000


main(GenAI)
