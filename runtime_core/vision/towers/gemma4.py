"""The tower of Gemma 4, and the patch embedder that takes its place in the "unified" 12B."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from runtime_core.formats import Settings
from runtime_core.graph import Node, Weight, ops
from runtime_core.graph.quants import Floats
from runtime_core.vision.towers.base import BICUBIC, Piece, Tower, axial_turns
from runtime_core.vision.towers.builder import MERGED, PATCHES, POSITIONS, TURNS, TowerBuilder

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma4Tower(Tower):
    """A picture keeps its proportions, and is scaled to a fixed number of rows at most."""

    defaults: ClassVar = {"hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "patch_size": 16}
    defaults |= {"pooling_kernel_size": 3, "max_soft_tokens": 280, "layer_norm_eps": 1e-6}
    defaults |= {"image_mean": 0.0, "image_std": 1.0, "resample": BICUBIC}
    in_template = "<|image|>"
    placeholder = "<pad>"  # whose per-layer inputs an image's rows take
    _table: Weight
    _standard: list[Floats]  # the bias and the scale of the pooled rows, if there are any

    @property
    def merge(self) -> int:
        return self.size("pooling_kernel_size")

    @property
    def most_patches(self) -> int:
        return self.size("max_soft_tokens") * self.merge**2

    def sees_both_ways(self, attention: ops.Attention) -> bool:
        if self.model.format == "gguf":  # it has no key for this. The sizes with per-layer inputs are causal
            return bool(attention.window) and "per_layer_token_embd.weight" not in self.model.tensors
        return bool(attention.window) and self.model.settings.values.get("use_bidirectional_attention") == "vision"

    def split(self, picture: Image) -> list[str | Piece]:
        side, most = self.patch_size * self.merge, self.size("max_soft_tokens")
        factor = math.sqrt(most * side**2 / (picture.width * picture.height))
        columns, rows = (math.floor(factor * length / side) for length in picture.size)
        if not rows * columns:
            longer = min(max(picture.size) // min(picture.size), most)
            columns, rows = (longer, 1) if picture.width > picture.height else (1, longer)
        return ["<|image>", self.piece(self.resized(picture, columns * side, rows * side)), "<image|>"]

    def encoder(self, build: TowerBuilder) -> Node:
        width = self.size("hidden_size")
        self._read_table(build, width)
        self._standard = [
            x.to_float() for x in (build.tensors.find(f"v.std_{n}", width) for n in ("bias", "scale")) if x
        ]
        x = build.with_positions(build.patch_embedding(ops.Input(name=PATCHES, columns=3 * self.patch_size**2), width))
        self._head_size = build.stored("v.blk.0.attn_q_norm.weight").columns
        turns = ops.Input(name=TURNS, columns=self._head_size)
        for layer in (f"v.blk.{index}" for index in range(self.size("num_hidden_layers"))):
            attended = _attention(build, layer, build.norm(f"{layer}.ln1", x), turns)
            x = ops.Add(name=f"{layer}.after_attn", left=x, right=build.norm(f"{layer}.attn_post_norm", attended))
            normed = build.norm(f"{layer}.ln2", x)
            gate, up = (_clipped(build, f"{layer}.ffn_{part}", normed) for part in ("gate", "up"))
            hidden = ops.Multiply(name=f"{layer}.gated", left=ops.GELU(name=f"{layer}.act", x=gate), right=up)
            fed = _clipped(build, f"{layer}.ffn_down", hidden, width=width)
            x = ops.Add(name=layer, left=x, right=build.norm(f"{layer}.ffn_post_norm", fed))
        return x

    def projector(self, build: TowerBuilder) -> Node:
        name = "mm.input_projection"
        stored = build.stored(f"{name}.weight")
        return build.linear(
            name,
            build.norm_without_gain("mm.norm", ops.Input(name=MERGED, columns=stored.columns), stored.columns),
            stored.rows,
        )

    def inputs(self, piece: Piece) -> dict[str, Floats]:
        rope = Settings(self.settings.path, self.settings.get("rope_parameters", dict) or {})
        turns = axial_turns(self._coordinates(piece), self._head_size, rope.positive("rope_theta", float, 100.0))
        return {PATCHES: 2 * self._patches(piece) - 1, POSITIONS: self._positions(piece), TURNS: turns}

    def merged(self, squares: Floats) -> Floats:
        pooled: Floats = squares.mean(axis=1) * math.sqrt(squares.shape[2])
        return (pooled - self._standard[0]) * self._standard[1] if self._standard else pooled

    def _read_table(self, build: TowerBuilder, width: int) -> None:
        """The position table has rows for each column of patches, and as many for each row."""
        name = "v.position_embd.weight"
        self._table = build.matrix(name, build.stored(name).rows, width)
        if self._table.rows < 2 * self.size("max_soft_tokens") * self.merge:
            raise self.settings.wrong("max_soft_tokens", "no more than the position table covers")

    def _patches(self, piece: Piece) -> Floats:
        return self.patches(piece, channels_last=self.files.format != "gguf")

    def _coordinates(self, piece: Piece) -> NDArray[np.intp]:
        """Each patch's column, and then its row."""
        return np.indices(self.patch_grid(piece)).reshape(2, -1)[::-1]

    def _positions(self, piece: Piece) -> Floats:
        x, y = self._coordinates(piece)
        return self._table.to_float(x) + self._table.to_float(self._table.rows // 2 + y)


class Gemma4UnifiedTower(Gemma4Tower):
    """Each large patch becomes a row by itself."""

    @property
    def merge(self) -> int:
        return 1

    @property
    def patch_size(self) -> int:
        return self.size("patch_size") * self.size("pooling_kernel_size")

    def encoder(self, build: TowerBuilder) -> Node:
        width = build.stored("v.patch_norm.2.weight").columns
        self._read_table(build, width)
        x = build.layer_norm("v.patch_norm.1", ops.Input(name=PATCHES, columns=3 * self.patch_size**2), 1e-5)
        x = build.layer_norm("v.patch_norm.2", build.patch_embedding(x, width), 1e-5)
        return build.layer_norm("v.patch_norm.3", build.with_positions(x), 1e-5)

    def inputs(self, piece: Piece) -> dict[str, Floats]:
        return {PATCHES: self._patches(piece), POSITIONS: self._positions(piece)}

    def merged(self, squares: Floats) -> Floats:
        return squares[:, 0]

    def _positions(self, piece: Piece) -> Floats:
        if self.files.format == "gguf":
            return super()._positions(piece)
        x, y = self._coordinates(piece)  # here the table's rows for the two axes alternate
        return self._table.to_float(2 * x) + self._table.to_float(2 * y + 1)


def _attention(build: TowerBuilder, layer: str, x: Node, turns: Node) -> Node:
    size = turns.width
    # The model turns each half of a head by one axis, and `Rotary` pairs the two halves, so the middle quarters swap.
    in_head = np.arange(size).reshape(4, -1)[[0, 2, 1, 3]].ravel()

    def rotated(name: str) -> Node:
        order = np.add.outer(np.arange(0, build.stored(f"{name}.weight").rows, size), in_head).ravel()
        normed = build.norm(f"{name}_norm", _clipped(build, name, x, order=order), size, order)
        return ops.Rotary(name=f"{name}.rope", x=normed, turns=turns)

    values = build.norm_without_gain(f"{layer}.attn_v_norm", _clipped(build, f"{layer}.attn_v", x), size)
    attended = build.attention(layer, rotated(f"{layer}.attn_q"), rotated(f"{layer}.attn_k"), values, size, 1)
    return _clipped(build, f"{layer}.attn_out", attended, width=x.width)


def _clipped(
    build: TowerBuilder, name: str, x: Node, *, width: int | None = None, order: NDArray[np.intp] | None = None
) -> Node:
    """A projection, between the bounds that the smaller models have on its input and its output."""
    weights = build.read_linear(name, x, width or build.stored(f"{name}.weight").rows)
    weights = weights if order is None else weights.reordered(order)
    return _clamped(build, f"{name}.output", build.product(name, _clamped(build, f"{name}.input", x), weights))


def _clamped(build: TowerBuilder, name: str, x: Node) -> Node:
    names = f"{name}_min", f"{name}_max"
    bounds = [float(weight.to_float().flat[0]) for weight in map(build.tensors.peek, names) if weight]
    build.tensors.ignore(*names)
    if len(bounds) < 2 or np.isinf(bounds).all():
        return x
    return ops.Clamp(name=name, x=x, low=max(bounds[0], -1e30), high=min(bounds[1], 1e30))
