"""Requests as a busy service sees them: chats that go on, sampling, scoring, long prompts and cancellations."""

import random
from collections import Counter

from runtime_core import Error


class Workload:
    def __init__(self, llm, seed=0):
        self._llm, self._random, self._history = llm, random.Random(seed), []
        self.outcomes = Counter()
        self.greedy = []  # of the latest wave: each prompt, and its tokens

    def wave(self, size=10):
        draw, self.greedy = self._random, []
        asked = [(prompt, draw.choice([0, 0, 0.8])) for prompt in map(self._prompt, range(size))]
        requests = [
            self._llm.submit(prompt, max_tokens=draw.randint(1, 24), temperature=heat, ignore_eos=True)
            for prompt, heat in asked
        ]
        for request in draw.sample(requests, size // 5):
            if draw.random() < 0.5:  # in mid-answer; the others while queued or in mid-prompt
                self._attempt(lambda request=request: next(iter(request)))
            request.cancel()
        self._attempt(lambda: self._llm.logits(self._prompt(0), last=1))
        for (prompt, heat), request in zip(asked, requests, strict=True):
            result = self._attempt(request.result)
            self.outcomes[result.finish_reason if result else "failed"] += 1
            if result:
                self._history = [*self._history[-15:], prompt + result.token_ids]
                self.greedy += [] if heat else [(prompt, result.token_ids)]

    def _prompt(self, _):
        draw, room = self._random, min(self._llm.ctx_size, 512) - 24
        earlier = draw.choice(self._history) if self._history and draw.random() < 0.4 else []
        fresh = draw.choices(range(3, self._llm.vocab_size), k=min(room, 1 + int(draw.expovariate(1 / 40))))
        return (earlier + fresh)[-room:]

    def _attempt(self, call):
        try:
            return call()
        except Error as error:
            self.outcomes[type(error).__name__] += 1
