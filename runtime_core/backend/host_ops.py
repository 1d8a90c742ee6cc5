"""Small operations that any backend may do on the host."""

import numpy as np
from numpy.typing import NDArray


def argmax(logits: NDArray[np.float32]) -> NDArray[np.int32]:
    """Compute the `Argmax` operation: each row's best index, or -1 for a row with a NaN or an infinity."""
    best: NDArray[np.int32] = logits.argmax(axis=1).astype(np.int32)
    best[~np.isfinite(logits).all(axis=1)] = -1
    return best


def rope_angles(positions: NDArray[np.int32], frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return RoPE's angles, [tokens, 1, frequencies]. They are float32, to round as in the models' training."""
    return positions.astype(np.float32)[:, None, None] * frequencies
