"""Chooses a token from logits, in transformers' order: penalties, bias, grammar, temperature, and then filters."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from runtime_core.engine.penalties import Penalties
from runtime_core.engine.request import TokenLogprobs
from runtime_core.options.generation import Options

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

_STRIDE = 256  # tokens in each group of the two-stage draw


class Sampler:
    """Chooses one request's tokens. It has its own random generator, so other requests do not affect a seeded one."""

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        end_tokens: Collection[int] = (),
        spell: Callable[[int], bytes] = lambda token: b"",
    ) -> None:
        self._options = options
        self._penalties = Penalties(options, prompt, end_tokens, spell)

    @property
    def is_argmax(self) -> bool:
        """Whether the choice is always the argmax of the raw logits, which the device can compute itself."""
        return self._options.temperature == 0 and self._penalties.change_nothing

    def needs_only(self, count: int) -> bool:
        """Whether the choice is the same if `sample` is given only this many of the largest logits."""
        return 0 < self._options.top_k < count and self._options.top_n_sigma <= 0 and self._penalties.change_nothing

    def sample(self, logits: Floats, allowed: NDArray[np.bool_] | None = None) -> int:
        """Choose the next token, from those in the grammar's mask `allowed` if there is one."""
        with np.errstate(over="ignore", under="ignore"):  # an unlikely token's logit may overflow to -inf
            logits = self._penalties.applied_to(logits)
            if allowed is not None:  # the grammar overrules a ban by `logit_bias`, or no token might be left
                logits = np.where(allowed, np.maximum(logits, -1e30), -np.inf)
            if self._options.temperature == 0:
                token = int(logits.argmax())
            else:
                ids, weights = candidates(logits, self._options)
                if self._options.typical_p < 1:
                    weights = _only_typical(weights, self._options.typical_p)
                if self._options.xtc_probability and self._random.random() < self._options.xtc_probability:
                    weights = _without_top_choices(weights, self._options.xtc_threshold)
                index = self._draw(weights)
                token = index if ids is None else int(ids[index])
        self._penalties.record(token)
        return token

    @cached_property
    def _random(self) -> "np.random.Generator":
        """Made at the first draw, since `numpy.random` is slow to import and greedy decoding does without it."""
        seed = self._options.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def _draw(self, weights: Floats) -> int:
        """Draw an index by its weight, in two stages, since a running sum over a whole vocabulary is slow."""
        start = _STRIDE * self._pick(np.add.reduceat(weights, np.arange(0, len(weights), _STRIDE)))
        return start + self._pick(weights[start : start + _STRIDE])

    def _pick(self, weights: Floats) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))


def candidates(logits: Floats, options: Options) -> tuple[Ids | None, Floats]:
    """Return the ids that the first filters keep (None for all), and their weights, of which the largest is 1."""
    ids = None
    if options.top_n_sigma > 0:
        possible = logits[logits > -1e30]
        spread = float(possible.std(dtype=np.float64)) if len(possible) else 0
        logits = np.where(logits >= logits.max() - options.top_n_sigma * spread, logits, -np.inf)
    if 0 < options.top_k < len(logits):
        ids = _top(logits, options.top_k)
        logits = logits[ids]
    weights = logits - logits.max()
    weights *= 1 / max(options.temperature, 1e-30)
    np.exp(weights, out=weights)
    if options.top_p == 1 and options.min_p == 0:
        return ids, weights

    total = float(weights.sum())
    # All the tokens below this weight together weigh less than top-p leaves out, so they need not be sorted.
    negligible = total * (1 - options.top_p) / len(weights)
    kept = np.flatnonzero(weights >= min(1, max(options.min_p, negligible)))
    if options.top_p < 1:
        kept = kept[np.argsort(-logits[kept])]
        kept = kept[: 1 + weights[kept].cumsum(dtype=np.float64).searchsorted(options.top_p * total)]
    return kept if ids is None else ids[kept], weights[kept]


def _only_typical(weights: Floats, share: float) -> Floats:
    """Locally typical sampling: keep the tokens whose surprise is nearest the entropy, up to this share of the mass."""
    ids = np.flatnonzero(weights)
    chances = weights[ids] / weights.sum(dtype=np.float64)
    surprises = -np.log(chances)
    order = np.argsort(np.abs(surprises - chances @ surprises), kind="stable")
    kept = ids[order[: 1 + chances[order].cumsum().searchsorted(share)]]
    typical = np.zeros_like(weights)
    typical[kept] = weights[kept]
    return typical


def _without_top_choices(weights: Floats, threshold: float) -> Floats:
    """XTC: of the tokens whose probability reaches the threshold, keep only the least likely."""
    top = np.flatnonzero((weights > 0) & (weights >= threshold * weights.sum()))
    remaining = weights.copy()
    remaining[top[np.argsort(weights[top], kind="stable")][1:]] = 0
    return remaining


def token_logprobs(logits: Floats, token: int, alternatives: int) -> TokenLogprobs:
    """Return the token's log-probability and the best alternatives, before penalties, bias and temperature."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = _top(logits, alternatives) if alternatives else np.empty(0, np.intp)
    best = best[np.argsort(-logits[best], kind="stable")][:alternatives]
    top = dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return TokenLogprobs(token_id=token, logprob=float(logprobs[token]), top=top)


def _top(logits: Floats, count: int) -> Ids:
    """Return the ids of the `count` largest logits, and of any that tie with the last."""
    return np.flatnonzero(logits >= np.partition(logits, -count)[-count])
