"""Helpers that read the same field from every block of a [blocks, bytes] array."""

import numpy as np

from runtime_core.graph.quants.types import Bytes, Floats


def take(blocks: Bytes, start: int, stop: int) -> Bytes:
    """Copy the bytes from `start` to `stop` of each block. Moving them as one item is several times faster."""
    return blocks[:, start:stop].view(f"V{stop - start}").copy().view(np.uint8)


def half(blocks: Bytes, start: int) -> Floats:
    """Read the float16 at `start` of each block, as [blocks, 1] of float32."""
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def fields(blocks: Bytes, start: int, stop: int, *, bits: int, run: int) -> Bytes:
    """Unpack the fields of `bits` bits between `start` and `stop` to one byte each.

    The order is GGML's: each run of `run` bytes gives the lowest field of all its bytes, then the next, and so on.
    """
    packed = take(blocks, start, stop).reshape(-1)
    spread = np.empty((len(packed) // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        spread[:, index] = ((packed >> index * bits) & (2**bits - 1)).view(f"V{run}")
    return spread.view(np.uint8).reshape(len(blocks), -1)
