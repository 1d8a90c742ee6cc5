"""RoPE's frequency table, with the model's scaling applied."""

import numpy as np
from numpy.typing import NDArray

from runtime_core.formats import Checkpoint, Settings
from runtime_core.models.config import unsupported
from runtime_core.models.tensors import Tensors


def rope_frequencies(checkpoint: Checkpoint, tensors: Tensors, head_size: int) -> NDArray[np.float32]:
    settings = checkpoint.rope_settings
    rotated = settings.get("rotary_dim", int) or head_size * (settings.get("partial_rotary_factor", float) or 1)
    if rotated != head_size:
        raise unsupported(checkpoint, f"RoPE on {rotated:g} of a head's {head_size} values", "RoPE on whole heads")
    frequencies = settings.positive("rope_theta", float, 10_000.0) ** -(np.arange(0, head_size, 2) / head_size)

    factor = settings.get("factor", float)
    match settings.get("rope_type", str) or ("linear" if factor else "default"):
        case "default" | "none":
            pass
        case "linear":
            frequencies /= settings.positive("factor", float)
        case "llama3":
            frequencies = _llama3(frequencies, settings)
        case other:
            raise unsupported(checkpoint, f"the RoPE scaling {other!r:.60}", "linear, llama3 or no scaling")
    if divisors := tensors.find("rope_freqs.weight", head_size // 2):  # how GGUF states llama3 scaling
        with np.errstate(all="ignore"):  # damaged divisors are reported as non-finite logits
            frequencies /= divisors.to_float()[0]
    return frequencies.astype(np.float32)


def _llama3(frequencies: NDArray[np.float64], settings: Settings) -> NDArray[np.float64]:
    """Slow waves are stretched by the factor and fast ones kept, with a ramp between."""
    low, high = settings.positive("low_freq_factor", float), settings.positive("high_freq_factor", float)
    turns = frequencies * settings.positive("original_max_position_embeddings", int) / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(frequencies * (kept + (1 - kept) / settings.positive("factor", float)))
