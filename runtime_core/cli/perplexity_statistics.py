"""The figures of `perplexity`, from rows of logits. Each is defined as in llama.cpp's `llama-perplexity`."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runtime_core import ModelError

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}


class Scores:
    """Keeps a few numbers for each scored token. Rows are widened to float64 one at a time, to save memory."""

    def __init__(self) -> None:
        self._losses = array("d")  # negative log-likelihoods
        self._base_losses = array("d")
        self._divergences = array("d")
        self._same_top = array("b")

    def add(
        self, targets: Sequence[int], logits: NDArray[np.float32], base_logits: NDArray[np.float32] | None = None
    ) -> None:
        """Score tokens, given for each the row of logits that predicts it."""
        for row, target in enumerate(targets):
            own = _log_softmax(logits[row])
            self._losses.append(-own[target])
            if base_logits is None:
                continue
            base = _log_softmax(base_logits[row])
            self._base_losses.append(-base[target])
            if len(own) != len(base):  # one head is padded, so they are compared on the tokens that both have
                own, base = _log_softmax(own[: len(base)]), _log_softmax(base[: len(own)])
            self._divergences.append((np.exp(base) * (base - own)).sum())
            self._same_top.append(bool(own.argmax() == base.argmax()))

    def perplexity(self) -> dict[str, float]:
        return _exp_of_mean(self._losses)

    def summary(self) -> dict[str, Any]:
        figures = {"scored_tokens": len(self._losses), "perplexity": self.perplexity()}
        if not self._base_losses:
            return figures
        losses, base_losses = np.array(self._losses), np.array(self._base_losses)
        percentiles = np.percentile(self._divergences, list(_PERCENTILES.values())).tolist()
        delta_p = np.exp(-losses) - np.exp(-base_losses)
        return figures | {
            "base_perplexity": _exp_of_mean(base_losses),
            "perplexity_ratio": _exp_of_mean(losses - base_losses),
            "kl_divergence": _mean(self._divergences),
            "kl_divergence_percentiles": dict(zip(_PERCENTILES, percentiles, strict=True)),
            "delta_p": _mean(delta_p),
            "delta_p_rms": _root_of_mean(delta_p**2),
            "same_top": _mean(self._same_top),
        }


def _log_softmax(logits: NDArray[np.floating[Any]]) -> NDArray[np.float64]:
    row = logits.astype(np.float64)
    row -= row.max()
    row -= np.log(np.exp(row).sum())
    return row


def _mean(samples: ArrayLike) -> dict[str, float]:
    """The mean with its standard error, which the next two functions propagate to first order."""
    values = np.asarray(samples, np.float64)
    return {"value": float(values.mean()), "uncertainty": float(values.std(ddof=1)) / math.sqrt(len(values))}


def _exp_of_mean(samples: ArrayLike) -> dict[str, float]:
    mean, error = _mean(samples).values()
    if mean > 700:  # beyond float64
        raise ModelError(f"the text's mean log-probability is {-mean:.3g}", remedy="check the model for damage")
    return {"value": math.exp(mean), "uncertainty": math.exp(mean) * error}


def _root_of_mean(samples: ArrayLike) -> dict[str, float]:
    mean, error = _mean(samples).values()
    return {"value": math.sqrt(mean), "uncertainty": error / (2 * math.sqrt(mean)) if mean else 0.0}
