"""Small operations that any backend may do on the host."""

import numpy as np
from numpy.typing import NDArray


def argmax(logits: NDArray[np.float32]) -> NDArray[np.int32]:
    """The `Argmax` operation."""
    best: NDArray[np.int32] = logits.argmax(axis=1).astype(np.int32)
    best[~np.isfinite(logits).all(axis=1)] = -1
    return best


def rope_angles(positions: NDArray[np.int32], frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
    """[tokens, 1, frequencies], in float32 because that is the rounding that models were trained with."""
    return positions.astype(np.float32)[:, None, None] * frequencies
