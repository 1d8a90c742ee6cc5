"""Runs the workload on runtime-core, and also times each backend call."""

import statistics
import time
from itertools import pairwise

from hybrid_tasks import rollback, soak
from workload import main

from runtime_core import LLM
from runtime_core.backend import Executable


class Ours:
    def __init__(self, job, context):
        settings = job.get("settings", {})
        self.llm = LLM(job["model"], device=job["device"], ctx_size=context, threads=job["threads"], **settings)
        self.runs = []  # the start and end of each backend call
        for executable_class in Executable.__subclasses__():
            executable_class.run = self._timed(executable_class.run)

    def first_token(self, text):
        self.llm.generate(text, max_tokens=1, temperature=0)

    def warm_up(self):
        self.llm.warm_up()

    def kv_bytes(self, tokens):
        program = self.llm._worker.post(lambda engine: engine.scheduler.runners[0].program).result()
        return tokens * sum(program.block_bytes.values()) / program.block_size

    def text(self, prompt, count):
        return self.llm.generate(prompt, max_tokens=count, temperature=0).text

    def generate(self, prompts, count):
        results = self.llm.generate_batch(prompts, max_tokens=count, temperature=0, ignore_eos=True)
        assert all(len(result.token_ids) == count for result in results)
        return max(result.timings["prompt_ms"] for result in results) / 1000

    def logits(self, tokens):
        return self.llm.logits(tokens)

    def python_ms(self, steps):
        """The milliseconds from the end of one backend call to the start of the next, for the last `steps` steps."""
        return [1000 * (start - end) for (_, end), (start, _) in pairwise(self.runs[-steps - 1 :])]

    def step_seconds(self, sizes):
        """Time a step of each size that has one sequence and yields every row's logits, as when a draft is verified."""
        times = {size: [] for size in sizes}
        for size in sizes * 7:
            self.llm.logits(range(1000, 1000 + size))  # tokens that differ, so that they choose different experts
            times[size].append(self.runs[-1][1] - self.runs[-1][0])
        return {f"step_of_{size}": statistics.median(seconds) for size, seconds in times.items()}

    def _timed(self, run):
        def timed(executable, step):
            started = time.perf_counter()
            outputs = run(executable, step)
            self.runs.append((started, time.perf_counter()))
            return outputs

        return timed


main(Ours, rollback=rollback, soak=soak)
