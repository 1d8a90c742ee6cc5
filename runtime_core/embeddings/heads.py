"""What turns a text's final states into its vector or its score. It runs on the host, for each text by itself."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runtime_core.formats import Checkpoint
from runtime_core.formats.checkpoint import damaged, unsupported
from runtime_core.graph.quants import Floats
from runtime_core.models.tensors import Tensors

Stage = Callable[[Floats], Floats]  # from one vector to the next

# By their names in sentence-transformers. Each takes the rows to pool, and the position of the first.
POOLINGS: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, start: rows[0],
    "max": lambda rows, start: rows.max(axis=0),
    "mean": lambda rows, start: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, start: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, start: np.average(rows, axis=0, weights=start + 1 + np.arange(len(rows))),
    "lasttoken": lambda rows, start: rows[-1],
}


@dataclass(frozen=True)
class Dense:
    weight: Floats
    bias: Floats | float = 0.0
    tanh: bool = False

    @classmethod
    def read(cls, tensors: Tensors, name: str, inputs: int, *, tanh: bool = False) -> "Dense":
        stored = tensors.peek(f"{name}.weight")
        is_vector = stored and len(stored.shape) == 1  # GGUF may drop a dimension of 1
        weight = tensors.take(f"{name}.weight", *([inputs] if is_vector else [None, inputs]))
        bias = tensors.find(f"{name}.bias", weight.rows)
        return cls(weight.to_float(), bias.to_float()[0] if bias else 0.0, tanh)

    def __call__(self, x: Floats) -> Floats:
        result: Floats = np.einsum("oi,i->o", self.weight, x) + self.bias  # BLAS's threads would slow the backend's
        return np.tanh(result) if self.tanh else result


@dataclass(frozen=True)
class FirstValues:
    count: int

    def __call__(self, x: Floats) -> Floats:
        return x[: self.count]


def normalised(x: Floats) -> Floats:
    return x / max(float(np.sqrt(np.square(x).sum())), 1e-12)


def check_one_score(checkpoint: Checkpoint, classifier: Dense) -> Dense:
    if (labels := len(classifier.weight)) != 1:
        raise unsupported(checkpoint.path, f"a classifier with {labels} labels", "one score, as a reranker has")
    return classifier


def logit_difference(checkpoint: Checkpoint, tensors: Tensors, name: str, width: int, tokens: list[int]) -> Dense:
    """The first token's logit under the output matrix `name`, less that of the second token if there is one."""
    matrix = tensors.take(name, None, width)
    if not all(0 <= token < matrix.rows for token in tokens):
        raise damaged(checkpoint.path, f"its score is read from the tokens {tokens}, and it has {matrix.rows}")
    rows = matrix.to_float(np.array(tokens))
    return Dense(rows[:1] - rows[1:].sum(axis=0))
