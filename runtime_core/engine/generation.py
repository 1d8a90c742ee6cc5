"""A sequence that grows by sampling, until something ends it."""

import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_core.answers import Constraint, Reply, ReplyReader
from runtime_core.engine.request import Chunk, FinishReason, PromptProgress, Request, Result, TokenLogprobs
from runtime_core.engine.sampling import Sampler, token_logprobs
from runtime_core.engine.sequence import NonFiniteLogits, Sequence, Span
from runtime_core.errors import Error
from runtime_core.graph import ARGMAX, CANDIDATES, LOGITS
from runtime_core.options.generation import Options
from runtime_core.text import TextStream


class Generation(Sequence):
    """Samples a token from each output row, and publishes the text to its `request`."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        *,
        text: TextStream,
        end_tokens: frozenset[int],
        vocab_size: int,
        cancel: Callable[[Sequence], None],
        spans: Iterable[Span] = (),
        speculates: bool = False,
        candidates: int = 0,
        constraint: Constraint | None = None,
        reader: ReplyReader | None = None,
    ) -> None:
        self._sampler = Sampler(options, prompt, [end for end in end_tokens if end < vocab_size], text.token_bytes)
        scores_prompt = options.prompt_logprobs is not None
        output = LOGITS
        if options.logprobs is None and not (constraint or scores_prompt):
            output = (
                ARGMAX if self._sampler.is_argmax else CANDIDATES if self._sampler.needs_only(candidates) else LOGITS
            )
        first_wanted = 0 if scores_prompt else len(prompt) - 1
        super().__init__(prompt, first_wanted=first_wanted, output=output)
        self.spans = list(spans)
        self.request = Request(partial(cancel, self), len(prompt))
        self.options = options
        self.uses_cache = options.cache_prompt
        self._end_tokens = end_tokens
        self._text = text
        self._constraint = constraint
        self._reader = reader
        self._prompt_length = len(prompt)
        self._longest = len(prompt)  # the length at which the sequence ends; `fit` sets it
        self._chunks: list[Chunk] = []
        self._logprobs: list[TokenLogprobs] | None = None if options.logprobs is None else []
        first_entry = TokenLogprobs(token_id=prompt[0], logprob=math.nan, top={})
        self._prompt_logprobs = [first_entry] if scores_prompt else None
        self._started = self._first_token = 0.0  # times, which are 0 until then
        self._cached = 0  # tokens of the prompt that came from the prefix cache
        self._speculates = speculates
        self._drafted = self._accepted = 0
        self._drafts_disabled = False

    def start(self) -> None:
        if not self._started:
            self._started = time.perf_counter()
            self._cached = self.computed
            self.report_progress()

    def report_progress(self) -> None:
        if not self._first_token:
            total = self._prompt_length
            elapsed = round(1000 * (time.perf_counter() - self._started))
            self.request._publish(
                PromptProgress(total=total, cache=self._cached, processed=min(total, self.computed), time_ms=elapsed)
            )

    def fit(self, context: int) -> None:
        wanted = self.options.max_tokens
        self._longest = context if wanted is None else min(context, self._prompt_length + wanted)
        if len(self.tokens) > context or (len(self.tokens) >= self._longest and not self._unscored):
            self._finish("length", "", [])

    @property
    def _unscored(self) -> int:
        """How many of the prompt's tokens are still to get their log-probability."""
        return max(0, self._prompt_length - 1 - self.first_wanted)

    @property
    def preamble(self) -> int:
        """The prompt's first message, which ends at an end token. The very first token may be one that opens it."""
        return next((index for index in range(1, self._prompt_length) if self.tokens[index] in self._end_tokens), 0)

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1

    @property
    def draft_room(self) -> int:
        """The most draft tokens that the answer still has room for, with the token that follows them."""
        return 0 if self._drafts_disabled else self._longest - len(self.tokens) - 1

    def consume(self, rows: NDArray[Any]) -> None:
        """Sample a token from each row, and stop at the first token that differs from the draft's.

        Every token is sampled just as it would be without a draft. So the answer has the model's own distribution, and
        a seed gives the same answer with a draft and without.
        """
        if count := self._unscored:
            self._score_prompt(rows[:count])
            if len(rows := rows[count:]) == 0:
                return
        if len(self.tokens) >= self._longest:  # only the prompt's scores were wanted
            return self._finish("length", "", [])
        last_position = len(self.tokens) - 1
        draft = self.draft
        self.draft = []
        self._drafted += len(draft)
        try:
            for row, guess in zip(rows, [*draft, None], strict=True):
                token = int(row) if self.output == ARGMAX else self._sample(row)
                self._accepted += token == guess
                self._append(token)
                if self.finished or token != guess:
                    break
        except NonFiniteLogits:
            if not draft:
                raise
            # A draft token may be the cause, so the step is run again without drafts.
            self.computed = last_position
            self._drafts_disabled = True
        self.computed = min(self.computed, len(self.tokens) - 1)

    def _score_prompt(self, rows: NDArray[np.float32]) -> None:
        if not np.isfinite(rows).all():
            raise NonFiniteLogits
        assert self._prompt_logprobs
        for row in rows:
            self.first_wanted += 1
            token = self.tokens[self.first_wanted]
            self._prompt_logprobs.append(token_logprobs(row, token, self.options.prompt_logprobs or 0))

    def _append(self, token: int) -> None:
        if token < 0:
            raise NonFiniteLogits
        self._first_token = self._first_token or time.perf_counter()
        self.tokens.append(token)
        self.first_wanted += 1
        if token in self._end_tokens:
            return self._finish("stop", "", [token])
        text = self._text.push(token)
        if self._constraint and self._constraint.completed_by(token):
            return self._finish("stop", text, [token])
        if self._text.stopped or len(self.tokens) >= self._longest:
            return self._finish("length", text, [token])
        self.request._publish(self._chunk(text, [token]))

    def cancel(self) -> None:
        self._finish("cancelled", "", [])

    def fail(self, error: Error) -> None:
        self.finished = True
        self.request._publish(error, error)

    def _sample(self, logits: NDArray[np.float32]) -> int:
        """Return the next token, or -1 if a logit is not finite, as a device's argmax does."""
        if not np.isfinite(logits).all():
            return -1
        if self.output == CANDIDATES:
            best, ids = logits[:, logits[1].argsort()]  # in the vocabulary's order, so that a seed picks the same token
            return int(ids[self._sampler.sample(best)])
        token = self._sampler.sample(logits, self._constraint.allowed if self._constraint else None)
        if self._logprobs is not None:
            self._logprobs.append(token_logprobs(logits, token, self.options.logprobs or 0))
        return token

    def _finish(self, reason: FinishReason, text: str, tokens: list[int]) -> None:
        self.finished = True
        text += self._text.flush()
        last = self._chunk(text, tokens, "stop" if self._text.stopped else reason)
        result = Result(
            text="".join(chunk.text for chunk in self._chunks),
            token_ids=self.tokens[self._prompt_length :],
            finish_reason=last.finish_reason or reason,
            timings=self._timings(),
            logprobs=self._logprobs,
            reply=Reply.joined(chunk.reply for chunk in self._chunks if chunk.reply) if self._reader else None,
            prompt_logprobs=self._prompt_logprobs,
            stop_string=self._text.stopped,
        )
        self.request._publish(last, result)

    def _chunk(self, text: str, tokens: list[int], reason: FinishReason | None = None) -> Chunk:
        reply = self._reader.push(text, last=bool(reason)) if self._reader else None
        if reason == "stop" and self._reader and self._reader.has_called:
            reason = "tool_calls"
        logprobs = None if self._logprobs is None else self._logprobs[len(self._logprobs) - len(tokens) :]
        self._chunks.append(Chunk(text=text, token_ids=tokens, finish_reason=reason, logprobs=logprobs, reply=reply))
        return self._chunks[-1]

    def _timings(self) -> dict[str, float]:
        now = time.perf_counter()
        first_token = self._first_token or now
        predicted = len(self.tokens) - self._prompt_length
        computed = max(0, (self._prompt_length if predicted else self.computed) - self._cached)
        return {
            "cache_n": self._cached,
            **_rates("prompt", computed, computed, first_token - (self._started or now)),
            # The first token comes out of the prompt's pass, so the time since then covers one token less.
            **_rates("predicted", predicted, predicted - 1, now - first_token),
            **({"draft_n": self._drafted, "draft_n_accepted": self._accepted} if self._speculates else {}),
        }


def _rates(phase: str, tokens: int, timed_tokens: int, seconds: float) -> dict[str, float]:
    timed = timed_tokens > 0 and seconds > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / timed_tokens if timed else 0.0,
        f"{phase}_per_second": timed_tokens / seconds if timed else 0.0,
    }
