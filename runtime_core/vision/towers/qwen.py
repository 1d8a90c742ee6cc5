"""The tower of Qwen3.5, which takes a picture at its own size, and gives its rows positions on three axes."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from runtime_core.formats import Settings
from runtime_core.graph import Node, ops
from runtime_core.graph.derived import float_weight
from runtime_core.graph.quants import Floats
from runtime_core.vision.towers.base import BICUBIC, Piece, Tower, axial_turns
from runtime_core.vision.towers.builder import MERGED, PATCHES, POSITIONS, TURNS, TowerBuilder

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_ROWS = 4096  # for one picture, as in llama.cpp. The models allow four times as many, in sixteen times the time
_LEAST_PIXELS_IN_GGUF = 256 * 256  # which an mmproj need not state


class QwenTower(Tower):
    defaults: ClassVar = {"hidden_size": 1152, "depth": 27, "num_heads": 16, "patch_size": 16, "spatial_merge_size": 2}
    defaults |= {"layer_norm_eps": 1e-6, "image_mean": 0.5, "image_std": 0.5, "resample": BICUBIC}
    in_template = "<|vision_start|><|image_pad|><|vision_end|>"
    placeholder = "<|image_pad|>"
    _positions: Floats  # [side, side, width]

    @property
    def merge(self) -> int:
        return self.size("spatial_merge_size")

    @property
    def most_patches(self) -> int:
        return min(_MOST_ROWS, self._pixel_limits[1] // (self.patch_size * self.merge) ** 2) * self.merge**2

    def rope_axes(self, pairs: int) -> NDArray[np.intp]:
        text = self.model.settings
        rope = Settings(text.path, text.get("rope_parameters", dict) or text.get("rope_scaling", dict) or {})
        sections = text.list_of(f"{self.model.architecture}.rope.dimension_sections", int)
        sections = [*(sections or rope.list_of("mrope_section", int) or [11, 11, 10]), 0, 0]
        axes = np.zeros(pairs, np.intp)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes

    def split(self, picture: Image) -> list[str | Piece]:
        side = self.patch_size * self.merge
        most = self.most_patches // self.merge**2
        sizes = np.array(picture.size) / side
        counts = sizes.round()
        if counts.prod() > most:
            counts = np.floor(sizes / math.sqrt(sizes.prod() / most))
        elif counts.prod() < (least := self._pixel_limits[0] / side**2):
            counts = np.ceil(sizes * math.sqrt(least / sizes.prod()))
        columns, rows = map(int, counts.clip(1, most))
        if columns * rows > most:  # rounding up has passed the limit
            columns, rows = (most // rows, rows) if columns > rows else (columns, most // columns)
        return ["<|vision_start|>", self.piece(self.resized(picture, columns * side, rows * side)), "<|vision_end|>"]

    def encoder(self, build: TowerBuilder) -> Node:
        width, size = self.size("hidden_size"), self.patch_size
        side = math.isqrt(build.stored("v.position_embd.weight").rows)
        self._positions = (
            build.tensors.take("v.position_embd.weight", side**2, width).to_float().reshape(side, side, -1)
        )
        # A still picture is given twice, as two frames of a video, so the kernel's two slices are added.
        if self.files.format == "gguf":
            slices = [build.matrix(f"v.patch_embd.weight{end}", width, 3 * size**2).to_float() for end in ("", ".1")]
            kernel = slices[0] + slices[1]
        else:
            kernel = build.matrix("v.patch_embd.weight", width * 6, size**2).to_float().reshape(width, 3, 2, -1).sum(2)
        patches = ops.Input(name=PATCHES, columns=3 * size**2)
        x = build.patch_embedding(patches, width, float_weight("v.patch_embd", kernel.reshape(width, -1)))
        layers = self.settings.positive("num_hidden_layers", int, self.size("depth"))
        x = build.vit_layers(
            build.with_positions(x), layers, self.heads, ops.Input(name=TURNS, columns=width // self.heads)
        )
        return build.layer_norm("v.post_ln", x)

    def projector(self, build: TowerBuilder) -> Node:
        x = ops.Input(name=MERGED, columns=self.size("hidden_size") * self.merge**2)
        hidden = ops.ErfGELU(name="mm.1", x=build.linear("mm.0", x, x.width))
        return build.linear("mm.2", hidden, build.stored("mm.2.weight").rows)

    def inputs(self, piece: Piece) -> dict[str, Floats]:
        grid = self.patch_grid(piece)
        down, across = (_stretching(len(self._positions), count) for count in grid)
        positions = across @ np.tensordot(down, self._positions, 1)
        turns = axial_turns(np.indices(grid).reshape(2, -1), self.size("hidden_size") // self.heads, 10_000)
        return {PATCHES: self.patches(piece), POSITIONS: positions.reshape(len(turns), -1), TURNS: turns}

    @cached_property
    def _pixel_limits(self) -> tuple[int, int]:
        settings = self.settings
        if self.files.format == "gguf" or "max_pixels" in settings.values:
            least, most = _LEAST_PIXELS_IN_GGUF, 2**24
        else:
            least, most = (self.preprocessing("size").positive(f"{end}est_edge", int) for end in ("short", "long"))
        one_row = (self.patch_size * self.merge) ** 2
        return settings.positive("min_pixels", int, least), max(one_row, settings.positive("max_pixels", int, most))


def _stretching(points: int, count: int) -> Floats:
    """The matrix that interpolates `count` evenly spread values from so many points, with the ends aligned."""
    distances = abs(np.linspace(0, points - 1, count)[:, None] - np.arange(points))
    return np.maximum(0, 1 - distances).astype(np.float32)
