"""How llama.cpp's converter reorders and cuts matrices, for an adapter whose base is in the other format."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_core.formats import Checkpoint
from runtime_core.models.config import DecoderConfig
from runtime_core.models.families import FAMILIES
from runtime_core.models.layers.attention import AttentionMixer
from runtime_core.models.layers.delta_net import DeltaNetMixer
from runtime_core.models.tensors import grouped_rows

Order = NDArray[np.intp]

# The families that GGUF does not tell apart from another.
_ALSO_IN_GGUF = {"llama": ("mistral", "mixtral"), "mistral3": ("mistral", "ministral3")}


class Orders(NamedTuple):
    """The row and the column of one form that each of another form's is taken from."""

    rows: Order | None = None
    columns: Order | slice = slice(None)

    def inverse(self) -> "Orders":
        rows = None if self.rows is None else np.argsort(self.rows)
        return Orders(rows, self.columns if isinstance(self.columns, slice) else np.argsort(self.columns))


def is_same_family(gguf_architecture: str, base: Checkpoint) -> bool:
    if base.format == "gguf":
        return gguf_architecture == base.architecture
    is_also = base.architecture in _ALSO_IN_GGUF.get(gguf_architecture, ())
    return is_also or FAMILIES.get(gguf_architecture) is FAMILIES[base.architecture]


def gguf_orders(gguf_architecture: str, config: DecoderConfig, module: str, height: int) -> Orders:
    """For each row and column of the module's matrix in GGUF, the one in transformers."""
    in_gguf = FAMILIES[gguf_architecture].in_gguf
    if not (named := re.fullmatch(r"model\.layers\.(\d+)\.(?:self_attn|linear_attn)\.(\w+)", module)):
        return Orders()
    mixer, part = config.layers[int(named[1])].mixer, named[2]
    if isinstance(mixer, AttentionMixer) and in_gguf.get("interleaved_rope") and part in ("q_proj", "k_proj"):
        return Orders(rows=_transposed(height // mixer.head_size, 2, mixer.head_size // 2, 1))
    if isinstance(mixer, DeltaNetMixer) and in_gguf.get("tiled_value_heads"):
        size = 1 if part in ("in_proj_a", "in_proj_b") else mixer.value_size
        values = _transposed(1, mixer.key_heads, mixer.value_heads // mixer.key_heads, size)
        if part == "out_proj":
            return Orders(columns=values)
        if part in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"):  # any values are the last rows
            return Orders(rows=np.concatenate([np.arange(height - len(values)), height - len(values) + values]))
    return Orders()


def cut_by_converter(config: DecoderConfig, module: str, height: int) -> Iterator[tuple[str, Order, int]]:
    """Yield the module in transformers that this one may be a part of, its rows there, and that module's height."""
    if not (named := re.fullmatch(r"(model\.layers\.(\d+)\..+)\.(\w+)", module)):
        return
    parent, mixer, part = named[1], config.layers[int(named[2])].mixer, named[3]
    if part in ("gate_proj", "up_proj") and ".mlp" in parent:  # as in Granite 4
        yield f"{parent}.gate_up_proj", np.arange(height) + height * (part == "up_proj"), 2 * height
    elif part in ("in_proj_qkv", "in_proj_z") and isinstance(mixer, DeltaNetMixer):  # as in Qwen3-Next
        widths = 2 * [mixer.key_heads * mixer.key_size] + 2 * [mixer.value_heads * mixer.value_size]
        *qkv, z = grouped_rows(mixer.key_heads, widths)
        yield f"{parent}.in_proj_qkvz", z if part == "in_proj_z" else np.concatenate(qkv), sum(widths)


def _transposed(count: int, rows: int, columns: int, size: int) -> Order:
    """The order that transposes each of `count` tables, whose cells have `size` values."""
    return np.arange(count * rows * columns * size).reshape(count, rows, columns, size).swapaxes(1, 2).ravel()
