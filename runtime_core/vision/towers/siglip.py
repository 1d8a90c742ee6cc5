"""The towers of SmolVLM and Gemma 3, which are SigLIP on squares of one size."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from runtime_core.graph import Node, ops
from runtime_core.graph.derived import Transposed
from runtime_core.graph.quants import Floats
from runtime_core.models.tensors import with_values
from runtime_core.vision.towers.base import BILINEAR, LANCZOS, Piece, Tower
from runtime_core.vision.towers.builder import MERGED, PATCHES, POSITIONS, TowerBuilder

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGLIP = {"num_hidden_layers": 12, "image_size": 224, "layer_norm_eps": 1e-6, "image_mean": 0.5, "image_std": 0.5}
_LONGEST_EDGE = 4096  # transformers' own bound


class _Siglip(Tower):
    _positions: Floats

    @property
    def most_patches(self) -> int:
        return (self.size("image_size") // self.patch_size) ** 2

    def check(self) -> None:
        super().check()
        if not self.merge or self.size("image_size") % (self.patch_size * self.merge):
            raise self.settings.wrong("image_size", "a multiple of the side of the patches that make one row")

    def encoder(self, build: TowerBuilder) -> Node:
        width = self.size("hidden_size")
        self._positions = build.tensors.take("v.position_embd.weight", self.most_patches, width).to_float()
        x = build.with_positions(build.patch_embedding(ops.Input(name=PATCHES, columns=3 * self.patch_size**2), width))
        return build.layer_norm("v.post_ln", build.vit_layers(x, self.size("num_hidden_layers"), self.heads))

    def inputs(self, piece: Piece) -> dict[str, Floats]:
        return {PATCHES: self.patches(piece), POSITIONS: self._positions}

    def _square(self, picture: Image) -> Piece:
        return self.piece(self.resized(picture, self.size("image_size"), self.size("image_size")))


class SmolVLMTower(_Siglip):
    """A picture is cut into tiles, and followed by a small copy of the whole."""

    defaults: ClassVar = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    defaults |= {"scale_factor": 2, "resample": LANCZOS}
    in_template = placeholder = "<image>"

    @property
    def merge(self) -> int:
        return self.size("scale_factor")

    def split(self, picture: Image) -> list[str | Piece]:
        fake, side = "<fake_token_around_image>", self.size("image_size")
        picture = self.resized(picture, *_longest_at(self._longest_edge, *picture.size))
        parts: list[str | Piece] = []
        if self.settings.get("do_image_splitting", bool) is not False and max(picture.size) > side:
            picture = self.resized(picture, *_in_whole_tiles(side, *picture.size))
            for row in range(picture.height // side):
                for column in range(picture.width // side):
                    tile = picture.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
                    parts += [f"{fake}<row_{row + 1}_col_{column + 1}>", self.piece(tile)]
                parts.append("\n")
            parts.append("\n")
        return [*parts, f"{fake}<global-img>", self._square(picture), fake]

    def projector(self, build: TowerBuilder) -> Node:
        x = ops.Input(name=MERGED, columns=self.size("hidden_size") * self.merge**2)
        return build.linear("mm.model.fc", x, build.stored("mm.model.fc.weight").rows)

    @property
    def _longest_edge(self) -> int:
        if self.files.format == "gguf":  # the first mmproj files lack it, and their models all take four tiles
            return min(_LONGEST_EDGE, self.settings.positive("longest_edge", int, 4 * self.size("image_size")))
        return min(_LONGEST_EDGE, self.preprocessing("size").positive("longest_edge", int))


class Gemma3Tower(_Siglip):
    defaults: ClassVar = _SIGLIP | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    defaults |= {"scale_factor": 4, "mm_tokens_per_image": 256, "resample": BILINEAR}
    in_template = "<start_of_image>"
    placeholder = "<image_soft_token>"

    @property
    def merge(self) -> int:
        if self.files.format == "gguf":
            return self.size("scale_factor")
        return math.isqrt(self.most_patches // self.size("mm_tokens_per_image"))

    def sees_both_ways(self, attention: ops.Attention) -> bool:
        return True

    def split(self, picture: Image) -> list[str | Piece]:
        return ["\n\n<start_of_image>", self._square(picture), "<end_of_image>\n\n"]

    def merged(self, squares: Floats) -> Floats:
        return np.asarray(squares.mean(axis=1))

    def projector(self, build: TowerBuilder) -> Node:
        x = ops.Input(name=MERGED, columns=self.size("hidden_size"))
        gain = build.tensors.take("mm.soft_emb_norm.weight", x.width)
        if self.files.format != "gguf":  # whose converter has added it
            gain = with_values(gain, gain.to_float() + 1)
        normed = ops.RMSNorm(name="mm.soft_emb_norm", x=x, gain=gain, epsilon=build.epsilon)
        name = "mm.input_projection"
        stored = build.tensors.take(f"{name}.weight", x.width, build.stored(f"{name}.weight").columns)
        return ops.Linear(name=name, x=normed, weight=Transposed.of(stored, 1))


def _longest_at(edge: int, width: int, height: int) -> tuple[int, int]:
    """The size whose longer side is `edge`, with the shorter one made even. The roundings are transformers'."""
    ratio = width / height
    shorter = int(edge / ratio if width >= height else edge * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (edge, shorter) if width >= height else (shorter, edge)


def _in_whole_tiles(side: int, width: int, height: int) -> tuple[int, int]:
    ratio = width / height
    longer = math.ceil(max(width, height) / side) * side
    shorter = max(1, math.ceil(int(longer / ratio if width >= height else longer * ratio) / side)) * side
    return (longer, shorter) if width >= height else (shorter, longer)
