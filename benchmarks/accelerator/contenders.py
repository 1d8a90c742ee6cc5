"""The runtimes that are timed. Each lives in a process of its own, and gives a case's rate in tokens a second."""

import random
import time
from typing import Any

from benchmarks.accelerator.plan import Case
from runtime_core import LLM, OptionError

_CHANGED = 1 / 6  # of the tokens in the passage that a draft copies from


class Runtime:
    vocab_size: int

    def __init__(self) -> None:
        self._warm: set[Case] = set()

    def rate(self, case: Case, seed: int) -> float:
        """The first time, the case also runs once untimed, to compile, capture and allocate."""
        if case not in self._warm:
            self._time(case, self._prompts(case, random.Random(-1 - seed)))
            self._warm.add(case)
        seconds = self._time(case, self._prompts(case, random.Random(seed)))
        return case.sequences * (case.steps or case.prompt) / seconds

    def _prompts(self, case: Case, draw: random.Random) -> list[list[int]]:
        return [draw.choices(range(self.vocab_size), k=case.prompt) for _ in range(case.sequences)]

    def _time(self, case: Case, prompts: list[list[int]]) -> float:
        """The seconds from the first token to the last, or with no steps those up to the first token."""
        raise NotImplementedError


class Ours(Runtime):
    def __init__(self, model: str, **settings: Any) -> None:
        super().__init__()
        self._llm = LLM(model, prefix_cache_tokens=0, **settings)
        self._llm.warm_up()
        self.vocab_size = self._llm.vocab_size

    def counters(self) -> str:
        """What shows whether graphs were replayed, and whether a draft was used."""
        stats = self._llm.stats()
        text = "{hits:,} hits and {compiles:,} compiles in the graph cache".format(**stats["graph_cache"])
        if "draft" in stats:
            text += ", {accepted:,} of {drafted:,} guesses accepted".format(**stats["draft"])
        return text

    def _prompts(self, case: Case, draw: random.Random) -> list[list[int]]:
        """The model counts. With a draft it gets its own answer with some tokens changed, as when it edits a text."""
        if not self._llm.draft_strategy:
            return super()._prompts(case, draw)
        count = range(case.prompt - 1)
        return [[*(draw.randrange(self.vocab_size) if draw.random() < _CHANGED else token for token in count), 0]]

    def _time(self, case: Case, prompts: list[list[int]]) -> float:
        before = self._llm.stats()["steps"]["count"]
        started = time.perf_counter()
        results = self._llm.generate_batch(prompts, max_tokens=case.steps + 1, temperature=0, ignore_eos=True)
        if not case.steps:
            return time.perf_counter() - started
        if case.sequences > 1 and self._llm.stats()["steps"]["count"] - before > case.steps + 1:
            cause = f"the {case.sequences} sequences did not run together, for lack of memory or of room in a step"
            raise OptionError(cause, remedy="lower --batch-sizes, or raise --max-step-tokens")
        return max(result.timings["predicted_ms"] for result in results) / 1000
