"""What a request adds to or takes from the logits before a token is chosen: its bias, its penalties and its bans."""

from array import array
from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np

from runtime_core.graph.quants import Floats
from runtime_core.graph.step import Ints
from runtime_core.options.generation import Options

_LONGEST_RUN = 64  # that DRY measures; its penalty is overwhelming long before


class Penalties:
    """Follows one request's tokens. `spell` gives a token's bytes, by which DRY knows its breakers."""

    def __init__(
        self, options: Options, prompt: Sequence[int], end_tokens: Collection[int], spell: Callable[[int], bytes]
    ) -> None:
        self._options = options
        self._end_tokens = list(end_tokens)
        self._prompt_length = len(prompt)
        repeats = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        self._counts_repeats = bool(repeats and options.repeat_last_n)
        self._runs_dry = bool(options.dry_multiplier and options.dry_penalty_last_n)
        self.change_nothing = not (self._counts_repeats or self._runs_dry or options.logit_bias or options.min_tokens)
        self._tokens = array("i", () if self.change_nothing else prompt)
        with np.errstate(over="ignore"):
            self._biased = np.array(list(options.logit_bias), np.intp)
            self._biases = np.array(list(options.logit_bias.values()), np.float32)
        breakers = [text.encode(errors="replace") for text in options.dry_sequence_breakers]
        self._breaks = cache(lambda token: any(breaker in spell(token) for breaker in breakers))

    def record(self, token: int) -> None:
        self._tokens.append(token)

    def applied_to(self, logits: Floats) -> Floats:
        if self.change_nothing:
            return logits
        logits = logits.copy()
        tokens = np.array(self._tokens, np.int32)
        answer = tokens[self._prompt_length :]
        if self._counts_repeats:
            self._penalise_repeats(logits, tokens, answer)
        if self._runs_dry:
            self._penalise_runs(logits, _last(tokens, self._options.dry_penalty_last_n))
        logits[self._biased] += self._biases
        if len(answer) < self._options.min_tokens:
            logits[self._end_tokens] = -1e30
        return logits

    def _penalise_repeats(self, logits: Floats, tokens: Ints, answer: Ints) -> None:
        options = self._options
        if options.repetition_penalty != 1:
            repeated = _last(tokens, options.repeat_last_n)
            seen = logits[repeated]
            logits[repeated] = np.where(seen > 0, seen / options.repetition_penalty, seen * options.repetition_penalty)
        if options.presence_penalty or options.frequency_penalty:
            answered, counts = np.unique(_last(answer, options.repeat_last_n), return_counts=True)
            logits[answered] -= options.presence_penalty + options.frequency_penalty * counts

    def _penalise_runs(self, logits: Floats, tokens: Ints) -> None:
        """DRY: penalise each token that earlier followed the run with which the text now ends, by the run's length."""
        options = self._options
        lengths = np.zeros(len(logits), np.int32)  # of the longest run that each token would extend
        followers = np.arange(1, len(tokens))
        for length in range(1, min(_LONGEST_RUN, len(tokens) - 1) + 1):
            followers = followers[followers >= length]
            followers = followers[tokens[followers - length] == tokens[-length]]
            if not len(followers) or self._breaks(int(tokens[-length])):
                break
            lengths[tokens[followers]] = length
        for token in np.flatnonzero(lengths >= max(1, options.dry_allowed_length)).tolist():
            if not self._breaks(token):
                growth = np.float64(options.dry_base) ** (lengths[token] - options.dry_allowed_length)
                logits[token] -= min(options.dry_multiplier * growth, 1e30)


def _last(tokens: Ints, count: int) -> Ints:
    return tokens if count < 0 else tokens[max(0, len(tokens) - count) :]
